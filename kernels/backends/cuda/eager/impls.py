"""The table of eager implementations that take the place of a primitive's `impl` on CuPy.

They work around what CuPy lacks or gets wrong, and avoid waiting for the GPU.
"""

import functools
import importlib
import math
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.core.eager import ByType, Function, specialized
from functrace.core.primitive import Primitive
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.kernels.backends.cuda.eager import kernels, linalg
from functrace.kernels.backends.cuda.eager.scatter import scatter_in_parallel
from functrace.primitives.composites import impl_from
from functrace.primitives.fft import fft
from functrace.primitives.indexed import scatter
from functrace.primitives.moments import moment
from functrace.primitives.movement import Axes, iota
from functrace.primitives.pointwise import div, shift_left, shift_right, threefry
from functrace.primitives.reductions import UFUNCS, accumulator, cumulative, reduce
from functrace.primitives.scaled_products import scaled_product
from functrace.primitives.special import erf_inv, hankel, hankel_series

_METHODS = {"mul": "prod", "max": "max", "min": "min"}


def _hillis_steele_scan(xp: Any, x: Any, op: str, axis: int) -> Any:
    x, distance = xp.moveaxis(x, axis, 0), 1
    while distance < len(x):
        combined = getattr(xp, UFUNCS[op])(x[:-distance], x[distance:])
        x, distance = xp.concatenate([x[:distance], combined]), 2 * distance
    return xp.moveaxis(x, 0, axis)


def _sum(xp: Any, x: Any, axes: Axes, result: DType) -> Any:
    if xp is not np and kernels.can_reduce(x, "add", axes):
        return kernels.reduced(xp, x, "add", axes, accumulator(x.dtype), result)
    return x.sum(axes, dtype=accumulator(x.dtype))


def _reduce(xp: Any, x: Any, *, op: str, axes: Axes) -> Any:
    x = x.astype(np.float32) if x.dtype in dtypes.HALF else x
    if op == "add":
        return _sum(xp, x, axes, x.dtype)
    if xp is not np and kernels.can_reduce(x, op, axes):
        return kernels.reduced(xp, x, op, axes, x.dtype, x.dtype)
    if op in _METHODS:
        return getattr(x, _METHODS[op])(axes)
    for axis in reversed(axes):  # CuPy has no bitwise reductions
        x = _hillis_steele_scan(xp, x, op, axis).take(-1, axis)
    return x


def _cumulative(xp: Any, x: Any, *, op: str, axis: int, reverse: bool) -> Any:
    x = x.astype(np.float32) if x.dtype in dtypes.HALF else x
    if reverse:
        return xp.flip(_cumulative(xp, xp.flip(x, axis), op=op, axis=axis, reverse=False), axis)
    if op == "add":
        return x.cumsum(axis, accumulator(x.dtype))
    return x.cumprod(axis) if op == "mul" else _hillis_steele_scan(xp, x, op, axis)


def _decomposed(primitive: Primitive) -> Function:
    assert primitive.decompose
    return impl_from(primitive.decompose)


def _moment(xp: Any, divisor: Any, *parts: Any, axes: Axes, power: int, root: bool) -> Any:
    """Checking a sum's range would wait for the GPU, so it is made in a type that holds any."""
    if divisor.dtype == dtypes.float64:
        return _decomposed(moment)(xp, divisor, *parts, axes=axes, power=power, root=root)
    terms = parts if power == 1 else [xp.multiply(x, x, dtype=dtypes.float64) for x in parts]
    total = functools.reduce(xp.add, [_sum(xp, x, axes, dtypes.float64) for x in terms])
    return xp.sqrt(total / divisor) if root else total / divisor


def _scatter(xp: Any, x: Any, updates: Any, *indices: Any, combine: str, unique: bool) -> Any:
    # CuPy has no atomic product, and its atomic sums come in no fixed order.
    unordered = combine == "add" and x.dtype in dtypes.INEXACT and config.deterministic
    if unique or combine != "mul" and not unordered:
        return scatter_in_parallel(xp, x, updates, indices, combine, unique)
    return linalg.on_host(scatter)(xp, x, updates, *indices, combine=combine, unique=unique)


def _fft(xp: Any, x: Any, *, kind: str, axes: Axes, length: int, norm: str) -> Any:
    if kind != "irfft":
        return getattr(xp.fft, f"{kind}n")(x, axes=axes, norm=norm)
    # cuFFT's result is undefined unless the terms that are their own mirror images are real.
    x = xp.fft.ifftn(x, axes=axes[:-1], norm=norm) if axes[:-1] else x.copy()
    for place in [0] if length % 2 else [0, length // 2]:
        x.imag[(slice(None),) * axes[-1] + (place,)] = 0
    return xp.fft.irfft(x, length, axes[-1], norm)


def _complex_div(xp: Any, x: Any, y: Any) -> Any:
    """An overflow on the way raises nothing here, so the range must always be provided for."""
    if y.dtype == dtypes.complex64:
        return xp.divide(x, y, dtype=dtypes.complex128).astype(y.dtype)
    size = xp.maximum(abs(y.real), abs(y.imag))
    scale = xp.where(size < 2.0**-1000, 2.0**54, xp.where(size > 2.0**1000, 2.0**-4, 1.0))
    return xp.where(scale == 1, xp.divide(x, y), xp.multiply(x, scale) / xp.multiply(y, scale))


def _divider(xp: Any, x: ArrayType, y: ArrayType) -> Function:
    if x.dtype in dtypes.COMPLEX:
        return functools.partial(_complex_div, xp)
    return specialized(div.impl, xp, (x, y), {})


def _shifter(primitive: Primitive, xp: Any, x: ArrayType, count: ArrayType) -> Function:
    options = primitive is shift_left, x.dtype.kind == "i"
    return kernels.elementwise(xp, primitive.name, 2, kernels.shift_source, *options)


def _iota(xp: Any, *, size: int, dtype: DType) -> Any:
    """With no conversion, if that would keep the bits."""
    if dtype in (dtypes.int64, dtypes.uint64):
        return xp.arange(size, dtype=dtypes.int64).view(dtype)
    return iota.impl(xp, size=size, dtype=dtype)


def _erf_inv(xp: Any, y: Any) -> Any:
    if y.dtype == dtypes.float64:
        return erf_inv.impl(xp, y)
    return kernels.elementwise(xp, "erf_inv", 1, kernels.erf_inv_source)(
        y.astype(np.float32, copy=False)
    )


def _unless_empty(
    primitive: Primitive, impl: Function, xp: Any, *buffers: Any, **params: Any
) -> Any:
    return (impl if buffers[-1].size else primitive.impl)(xp, *buffers, **params)


_NONEMPTY: dict[Primitive, Function] = {reduce: _reduce, cumulative: _cumulative, fft: _fft}
IMPLS: dict[Primitive, Function] = {
    div: ByType(_divider),
    erf_inv: _erf_inv,
    iota: _iota,
    threefry: ByType(
        lambda xp, *_: kernels.elementwise(xp, "threefry", 2, kernels.threefry_source)
    ),
    **{p: ByType(functools.partial(_shifter, p)) for p in (shift_left, shift_right)},
    moment: _moment,
    scaled_product: _decomposed(scaled_product),
    scatter: _scatter,
    **{p: functools.partial(_unless_empty, p, f) for p, f in (_NONEMPTY | linalg.IMPLS).items()},
}


def special_function(xp: Any, name: str) -> Function:
    """CuPy's counterpart of a function in `scipy.special`."""
    module = importlib.import_module("cupyx.scipy.special")

    def betaincc(a: Any, b: Any, x: Any) -> Any:
        """CuPy has no complement, and 1 - x would round a small x away. NaN asks for our series."""
        return xp.where(x < 1e-3, math.nan, module.betainc(b, a, 1 - x))

    def scaled_bessel(x: Any) -> Any:
        """CuPy scales the function after computing it, by when it may have overflowed."""
        wide, order = x.astype(np.float64), int(name == "i1e")
        far = hankel(abs(wide), hankel_series(order, 7), xp.sqrt) * xp.sign(wide) ** order
        return xp.where(abs(wide) < 600, getattr(module, name)(wide), far).astype(x.dtype)

    ours: dict[str, Function] = {"betaincc": betaincc, "i0e": scaled_bessel, "i1e": scaled_bessel}
    return ours.get(name) or getattr(module, name)

"""Fourier transforms of any length and rank, in terms of the kernel for many short lines.

A long line, or one of few, is a matrix whose columns and rows are transformed in two stages. If it
has too large a prime factor for that, it becomes a convolution, by Bluestein's method.
"""

import functools
import math
from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType
from functrace.kernels.backends.cpu.library.butterflies import radices
from functrace.kernels.backends.cpu.library.fourier_lines import Fourier, chirps, max_length
from functrace.kernels.backends.cpu.library.microkernels import lanes_of
from functrace.kernels.ir.primitives import library_call
from functrace.primitives import pointwise as ops
from functrace.primitives.fft import fft, normalized
from functrace.primitives.movement import (
    Axes,
    concatenated,
    flip,
    move_axis,
    pad_axis,
    positions,
    replaced,
    reshaped,
    slice_axis,
    swap_last,
    zeros,
)
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted

_STAGE_WORK = 400  # what a further step costs, however small
_MAX_IDLE_CONVOLUTION = 200  # the length up to which one is done in the workspace for a few lines


def _run(kernels: Sequence[Fourier], x: Array, shape: Sequence[int] | None = None) -> Array:
    for kernel in kernels:
        side, dtype = kernel.side(1), kernel.dtype
        own = shape if shape and kernel is kernels[-1] else [kernel.stack * side.size // side.parts]
        type = ArrayType(tuple(own), dtype if side.parts == 1 else dtypes.to_complex(dtype))
        (x,) = library_call(x, kernel.table(), kernel=kernel, types=(type,))
    return x


def _work(kernels: Sequence[Fourier]) -> float:
    fits = all(kernel.room <= max_length() for kernel in kernels)
    return sum(_STAGE_WORK + kernel.work for kernel in kernels) if fits else math.inf


def _stages(rows: Fourier, height: int) -> list[Fourier]:
    """For rows taken as matrices of this height. A real one has real columns, and then half as
    many rows to transform. Its inverse retraces those steps."""
    dtype, kind, count, whole, scale = rows.dtype, rows.kind, rows.lines, rows.length, rows.scale
    width, lines = whole // height, height // 2 + 1 if "r" in kind else height
    down = functools.partial(Fourier, dtype, kind, count, width, height, ("columns", "columns"))
    across = functools.partial(Fourier, dtype, kind.replace("r", ""), count, lines, width)
    if kind == "irfft":
        return [across(("folded", "rows"), 1.0, whole, True), down(scale)]
    last = across(("rows", "folded" if kind == "rfft" else "columns"), scale, whole)
    return [down(1.0, whole, True), last]


def _heights(length: int) -> list[int]:
    small = [p for p in range(2, math.isqrt(length) + 1) if length % p == 0]
    return [*small[-4:][::-1], *(length // p for p in small[-4:][::-1])]


def _best(rows: Fourier) -> list[Fourier]:
    """One kernel or two stages. If there are lines for all lanes, one pass over memory is best."""
    if rows.lines >= lanes_of(rows.dtype) and rows.room <= max_length():
        return [rows]
    return min([[rows], *(_stages(rows, height) for height in _heights(rows.length))], key=_work)


def _real_as_complex(x: Array, kind: str, length: int, scale: float) -> Array:
    last = x.ndim - 1
    if kind == "rfft":
        whole = _along(converted(x, dtypes.to_complex(x.dtype)), "fft", last, length, scale)
        return slice_axis(whole, last, 0, length // 2 + 1)
    place = positions(x.shape, last)
    x = ops.complex_(ops.real(x), where((place == 0) | (2 * place == length), 0, ops.imag(x)))
    mirrored = conj(flip(slice_axis(x, last, 1, (length + 1) // 2), axes=(last,)))
    return ops.real(_along(concatenated([x, mirrored], last), "ifft", last, length, scale))


@functools.lru_cache(maxsize=4)
def _chirp_parts(dtype: DType, length: int, inverse: bool) -> list[Array]:
    return [from_numpy(part, dtype) for z in chirps(length, inverse) for part in (z.real, z.imag)]


def _by_convolution(x: Array, kind: str, length: int, scale: float) -> Array:
    parts, last = _chirp_parts(dtypes.to_real(x.dtype), length, kind == "ifft"), x.ndim - 1
    chirp, spectrum = ops.complex_(*parts[:2]), ops.complex_(*parts[2:])
    x = _along(pad_axis(x * chirp, last, 0, spectrum.size - length), "fft", last, spectrum.size, 1)
    x = _along(x * spectrum, "ifft", last, spectrum.size, scale)
    return slice_axis(x, last, 0, length) * chirp


def _in_more_stages(x: Array, rows: Fourier) -> Array:
    """For a complex line that has only small factors, but is too long for two stages."""
    height = max(p for p in range(2, max_length() // 2) if rows.length % p == 0)
    width = rows.length // height
    y = _run(_stages(rows, height)[:1], x, (rows.lines, height, width))
    return reshaped(swap_last(_along(y, rows.kind, 2, width, rows.scale)), x.shape)


def _along(x: Array, kind: str, axis: int, length: int, scale: float) -> Array:
    dtype, last = dtypes.to_real(x.dtype), x.ndim - 1
    if length == 1:
        return (ops.real(x) if kind == "irfft" else converted(x, dtypes.to_complex(dtype))) * scale
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    shape = replaced(x.shape, axis, length // 2 + 1 if kind == "rfft" else length)
    rows = Fourier(dtype, kind, 1, outer * inner, length, ("rows", "rows"), scale)
    kernels = _best(rows)
    if inner > 1:
        columns = [Fourier(dtype, kind, outer, inner, length, ("columns", "columns"), scale)]
        moved = max(x.size, math.prod(shape))  # by each of the transposes that rows need
        if _work(columns) < _work(kernels) + 2 * (_STAGE_WORK + moved):
            return _run(columns, x, shape)
    elif _work(kernels) < math.inf:
        is_idle = rows.lines == 1 and len(kernels) == 1 and rows.room != rows.size
        if not is_idle or length <= _MAX_IDLE_CONVOLUTION:
            return _run(kernels, x, shape)
    if axis != last:
        return move_axis(_along(move_axis(x, axis, last), kind, last, length, scale), last, axis)
    if "r" in kind:
        return _real_as_complex(x, kind, length, scale)
    return _in_more_stages(x, rows) if radices(length) else _by_convolution(x, kind, length, scale)


def lower(x: Array, *, kind: str, axes: Axes, length: int, norm: str) -> Array:
    if not x.size:
        params = {"kind": kind, "axes": axes, "length": length, "norm": norm}
        return zeros(fft.result_types([x.type], params)[0])
    steps = [(kind.replace("r", ""), axis, x.shape[axis]) for axis in axes[:-1]]
    steps.insert(len(steps) if kind == "irfft" else 0, (kind, axes[-1], length))
    # The first step scales, so that later ones overflow no sooner than the result does.
    scale = normalized(1.0, kind, math.prod(count for _, _, count in steps), norm)
    for step in steps:
        x, scale = _along(x, *step, scale), 1.0
    return x

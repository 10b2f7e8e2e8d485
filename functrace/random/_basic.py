"""The samplers that turn bits into numbers directly, and the argument handling that all share."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness, is_python_scalar
from functrace.core.dtypes import DType
from functrace.core.errors import ShapeError, located
from functrace.core.narrow_floats import finfo
from functrace.core.types import Shape, broadcast_shapes
from functrace.numpy import nextafter
from functrace.numpy._arguments import require_choice
from functrace.primitives.elementary import log, log1p
from functrace.primitives.operators import cast, where
from functrace.primitives.pointwise import (
    bitcast,
    complex_,
    converted,
    like,
    maximum,
    rem,
    stop_gradient,
)
from functrace.primitives.special import erf_inv
from functrace.random._keys import (
    ShapeLike,
    as_shape,
    bits,
    folded,
    hashes,
    requested_dtype,
    spare_bits,
    subkeys,
)

__all__ = ["bernoulli", "gumbel", "normal", "rademacher", "randint", "uniform"]

_P = ParamSpec("_P")

_RARE = 2.0**-13  # below this, the gaps between uniform float32 variates bias a probability by 0.1%


def float_dtype(name: str, dtype: Any) -> DType:
    return requested_dtype(name, dtype, dtypes.float64, dtypes.FLOATING)


def drawn_wide(sampler: Callable[_P, Array]) -> Callable[_P, Array]:
    """Make a sampler serve a 16-bit `dtype` by drawing in float32, and rounding once.

    A uniform bfloat16 has only 128 values, and a float16 has 1,024.
    """
    signature = inspect.signature(sampler)
    place = list(signature.parameters).index("dtype")

    @functools.wraps(sampler)
    def draw(*args: Any, **kwargs: Any) -> Array:
        dtype = float_dtype(sampler.__name__, args[place] if args[place:] else kwargs.get("dtype"))
        if dtype not in dtypes.HALF:
            return sampler(*args, **kwargs)
        wide = signature.bind(*args, **kwargs).arguments | {"dtype": dtypes.float32}
        return converted(sampler(**wide), dtype)  # type: ignore[call-arg,arg-type]

    return draw


def sample_shape(name: str, shape: ShapeLike | None, *parameters: Shape) -> Shape:
    """The shape of a draw whose parameters have these shapes. They must broadcast to it."""
    if shape is None:
        return broadcast_shapes(*parameters, name=name)
    shape = as_shape(shape)
    if broadcast_shapes(shape, *parameters, name=name) != shape:
        listed = " and ".join(map(str, parameters))
        problem = f"The parameters of {name}, of shapes {listed}, do not broadcast to {shape}."
        raise ShapeError(located(problem, "`shape` is that of the whole result."))
    return shape


def prepared(name: str, shape: ShapeLike | None, dtype: Any, *parameters: ArrayLike) -> list[Any]:
    """The shape and floating type of a draw, then its parameters as arrays of that type."""
    dtype = float_dtype(name, dtype)
    arrays = [cast(parameter, dtype) for parameter in parameters]
    return [sample_shape(name, shape, *(x.shape for x in arrays)), dtype, *arrays]


def bits_for(dtype: DType) -> DType:
    """The type of the bits that a uniform float is made from."""
    return dtypes.uint8 if finfo(dtype).nmant < 8 else dtypes.unsigned_like(dtype)


def unit_interval(words: Array, dtype: DType) -> Array:
    """Hashes as floats in [0, 1): the bits become the fraction of a number in [1, 2)."""
    info, unsigned, source = finfo(dtype), dtypes.unsigned_like(dtype), bits_for(dtype)
    fraction = converted(folded(words, source), unsigned) >> 8 * source.itemsize - info.nmant
    exponent_of_one = (1 << info.nexp - 1) - 1
    return bitcast(fraction | exponent_of_one << info.nmant, dtype=dtype) - 1


def within_gap(key: ArrayLike, words: Array, dtype: DType) -> Array:
    """What fills the gap above the float32 `unit_interval(words)`, from the bits that it leaves."""
    return converted(spare_bits(key, words), dtype) * 2.0**-55


def standard_normal(words: Array, dtype: DType) -> Array:
    """Hashes as normal variates, through the inverse of erf on (-1, 1)."""
    above_minus_one = float(finfo(dtype).epsneg) - 1
    return math.sqrt(2) * erf_inv(unit_interval(words, dtype) * 2 + above_minus_one)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Floats that are uniform in [minval, maxval).

    The bounds broadcast to `shape`. They come after `dtype`, so pass them by keyword. The default
    `dtype` is float32.

    >>> x = ft.random.uniform(ft.random.key(0), (1000,), minval=2, maxval=3)
    >>> bool(x.min() >= 2), bool(x.max() < 3)
    (True, True)
    """
    shape, dtype, low, high = prepared("uniform", shape, dtype, minval, maxval)
    unit = unit_interval(hashes(key, as_shape(shape), bits_for(dtype)), dtype)
    if is_python_scalar(minval) and is_python_scalar(maxval) and (minval, maxval) == (0, 1):
        return unit
    part = where(high - low == math.inf, like(high, 0.5), 1)
    result = (unit * (high * part - low * part) + low * part) * (1 / part)
    gap = stop_gradient(high) - nextafter(
        stop_gradient(high), -math.inf
    )  # rounding may reach `high`
    return maximum(low, where(result >= high, high - gap, result))


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Normal variates of mean 0 and variance 1. Complex ones share that variance evenly.

    For another mean and deviation, write `mean + std * normal(key, shape)`. The default `dtype` is
    float32. 16-bit types give JAX's coarse draws, so bfloat16 stays within ±2.9: for the tails,
    draw in float32 and convert.

    >>> x = ft.random.normal(ft.random.key(0), (2,))
    >>> print(f"{x[0]:.2f} {x[1]:.2f}")
    1.62 2.03
    """
    dtype = requested_dtype("normal", dtype, dtypes.float64, dtypes.INEXACT)
    if dtype in dtypes.COMPLEX:
        parts = [normal(part, shape, dtypes.to_real(dtype)) / math.sqrt(2) for part in subkeys(key)]
        return complex_(*parts)
    return standard_normal(hashes(key, as_shape(shape), bits_for(dtype)), dtype)


def _coarse_and_fine(key: ArrayLike, shape: Shape, dtype: DType) -> tuple[Array, Array]:
    """A uniform variate, and a second that fills the gap between two values of the first."""
    coarse, fine = uniform(key, (2, *shape), dtype)
    return coarse, fine * float(finfo(dtype).eps)


def bernoulli(
    key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None, mode: str = "low"
) -> Array:
    """True with probability `p`, however small. Mode "high" draws twice the bits.

    `p` must be floating. It broadcasts to `shape`, which defaults to its own.

    >>> ft.random.bernoulli(ft.random.key(0), jnp.array([0.0, 1.0]))
    Array([False,  True], dtype=bool)
    """
    require_choice(mode, "mode", None, "low", "high")
    dtype = dtype_and_weakness(p)[0]
    if dtype not in dtypes.FLOATING:
        raise TypeError(located(f"The argument `p` of bernoulli must be floating, not {dtype}."))
    is_common = isinstance(p, float) and p >= _RARE
    size, dtype, p = prepared("bernoulli", shape, dtypes.widened(dtype), p)
    if mode != "high":
        unit = unit_interval(words := hashes(key, size, bits_for(dtype)), dtype)
        if is_common or dtype == dtypes.float64:
            return unit < p
        return where(p < _RARE, unit + within_gap(key, words, dtype), unit) < p
    coarse, fine = _coarse_and_fine(key, size, dtype)
    return fine < p - coarse


def _two_sided_exponential(key: ArrayLike, shape: Shape, dtype: DType) -> Array:
    """-log(1 - u), where two words of bits give u's distance from the nearer of 0 and 1."""
    words = bits(key, (2, *shape), dtypes.unsigned_like(dtype))
    unit = 0.5 ** (8 * dtype.itemsize)
    near_one = words[0] >> 8 * dtype.itemsize - 1 == 1
    high, low = converted(where(near_one, ~words, words), dtype)
    distance = (high + (low + 0.5) * unit) * unit
    return -where(near_one, log(distance), log1p(-distance))


@drawn_wide
def gumbel(
    key: ArrayLike, shape: ShapeLike = (), dtype: Any = None, mode: str | None = None
) -> Array:
    """Variates of density exp(-x - exp(-x)). Modes "high" and "highest" reach further out."""
    require_choice(mode, "mode", None, "low", "high", "highest")
    shape, dtype = as_shape(shape), float_dtype("gumbel", dtype)
    tiny = float(finfo(dtype).tiny)
    if mode == "highest":
        return -log(_two_sided_exponential(key, shape, dtype) + tiny)
    if mode == "high":
        coarse, fine = _coarse_and_fine(key, shape, dtype)
        return -log(-log1p(-where(coarse < 0.5, coarse + fine + tiny, coarse)))
    return -log(-log(uniform(key, shape, dtype) + tiny))


def _bound(value: ArrayLike, least: int, greatest: int, dtype: DType) -> tuple[Array, Any]:
    """A bound of randint, clipped to these limits, and where it was above them."""
    if isinstance(value, int):
        return cast(min(max(value, least), greatest), dtype), value > greatest
    x = as_array(value, "A bound of randint")
    x = x if x.dtype in dtypes.INTEGER else converted(x, dtypes.default_int())
    own_least, own_greatest = dtypes.limits(x.dtype)
    if own_least < least:
        x = maximum(x, like(x, least))
    above = x > greatest if own_greatest > greatest else False
    return converted(x if above is False else where(above, greatest, x), dtype), above


def _without_bias(offset: Array, span: Array, upper: Array, lower: Array) -> Array:
    """A wide span reads only the `lower` word, whose last, partial lap favours small offsets.

    If both that lap and what it lacks exceed 1/256 of the words, its draws are made again.
    """
    lap, wide = rem(-span, span), lambda x: converted(x, dtypes.uint64)
    slight = 1 << 8 * (span.dtype.itemsize - 1)
    again = (lap > slight) & (span - lap > slight) & (~lower < lap)
    redrawn = rem((wide(~lower) << 32) + wide(upper), wide(span))
    return where(again, converted(redrawn, offset.dtype), offset)


def randint(
    key: ArrayLike, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None
) -> Array:
    """Integers that are uniform in [minval, maxval). An empty range gives `minval`.

    The bounds broadcast to `shape`, and may be traced. The default `dtype` is int32. Over a span
    beyond 2²⁵ some draws differ from JAX's, which are biased there.

    >>> ft.random.randint(ft.random.key(0), (5,), 1, 7)
    Array([2, 1, 3, 2, 6], dtype=int32)
    """
    dtype = dtypes.default_int() if dtype is None else dtypes.resolve(dtype)
    if dtype not in dtypes.INTEGER:
        raise TypeError(located(f"The dtype of randint must be an integer type, not {dtype}."))
    working = dtype if dtype.itemsize >= 4 else dtypes.int32
    unsigned = dtypes.unsigned_like(working)
    low, _ = _bound(minval, *dtypes.limits(dtype), working)
    high, inclusive = _bound(maxval, *dtypes.limits(dtype), working)
    shape = sample_shape("randint", shape, low.shape, high.shape)
    # A span of the whole type wraps to 0, and a remainder by 0 keeps all the bits.
    span = converted(high - low, unsigned) + cast(inclusive, unsigned)
    span = where(high > low, span, 1)
    # Two words are reduced as one number of twice the width, which shrinks the modulo bias.
    words = [bits(part, shape, unsigned) for part in subkeys(key)]
    upper, lower = (rem(word, span) for word in words)
    root = rem(like(span, 1 << 4 * unsigned.itemsize), span)
    offset = rem(upper * rem(root * root, span) + lower, span)
    if not (isinstance(minval, int) and isinstance(maxval, int) and maxval - minval <= 2**25):
        offset = _without_bias(offset, span, *words)
    return converted(low + converted(offset, working), dtype)


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """-1 or 1, with equal probability."""
    dtype = requested_dtype("rademacher", dtype, dtypes.int64, dtypes.NUMBER - dtypes.UNSIGNED)
    return 2 * converted(bernoulli(key, 0.5, shape), dtype) - 1

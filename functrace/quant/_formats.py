"""The four formats. Each scales groups of consecutive elements along the last axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dtypes import DType, float32, uint8, uint32
from functrace.core.errors import located
from functrace.primitives.movement import require_shapes, reshaped, with_unit_axes
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import abs_, converted, like, maximum, minimum, round_, select
from functrace.primitives.reductions import reduced
from functrace.quant._codes import (
    E2M1,
    E4M3,
    as_float,
    decode_exponent,
    encode_exponent,
    pack,
    unpack,
)

# The group sizes and the widths of each mode, the default first.
_CHOICES = {
    "affine": ((64, 32, 128), (4, 2, 3, 5, 6, 8)),
    "mxfp4": ((32,), (4,)),
    "mxfp8": ((32,), (8,)),
    "nvfp4": ((16,), (4,)),
}
_MAX_NVFP4 = E2M1.largest * E4M3.largest


class Format(NamedTuple):
    mode: str
    group_size: int
    bits: int

    @staticmethod
    def named(mode: str, group_size: int | None, bits: int | None) -> "Format":
        if mode not in _CHOICES:
            raise ValueError(located(f"Unknown mode {mode!r}.", f"Use: {', '.join(_CHOICES)}."))
        given, values = {"group_size": group_size, "bits": bits}, []
        for (name, value), allowed in zip(given.items(), _CHOICES[mode]):
            if value is not None and value not in allowed:
                problem = f"In {mode} mode, {name} must be one of {sorted(allowed)}, not {value}."
                raise ValueError(located(problem))
            values.append(allowed[0] if value is None else int(value))
        return Format(mode, *values)

    def stored(self, w: ArrayLike, scales: ArrayLike, biases: ArrayLike | None) -> list[Array]:
        """The codes, the scales and any biases, checked against each other."""
        affine = self.mode == "affine"
        if affine != (biases is not None):
            raise ValueError(located(f"{self.mode} mode {'needs' if affine else 'has no'} biases."))
        codes = as_array(w, "w")
        factors = promote(scales, biases) if affine else [as_array(scales, "scales")]
        if codes.dtype != uint32 or factors[0].dtype not in (
            dtypes.FLOATING if affine else [uint8]
        ):
            raise TypeError(
                located(
                    f"Got {codes.dtype} codes and {factors[0].dtype} scales in {self.mode} mode.",
                    f"It needs uint32 codes and {'floating' if affine else 'uint8'} scales.",
                )
            )
        words = self.group_size * self.bits // 32
        require_shapes(
            codes.ndim >= 2
            and codes.shape[-1] % words == 0
            and all(x.shape == (*codes.shape[:-1], codes.shape[-1] // words) for x in factors),
            f"Codes of shape {codes.shape} do not go with scales of shape {factors[0].shape}.",
            f"Check that they were made with group_size={self.group_size} and bits={self.bits}.",
        )
        return [codes, *factors]

    def length(self, codes: Any) -> int:
        """The number of elements in each row."""
        return codes.shape[-1] * 32 // self.bits

    def levels(self, codes: Array) -> Array:
        """The values before scaling. The last axis becomes three: groups, then two within each."""
        words = self.group_size * self.bits // 32
        groups = reshaped(codes, (*codes.shape[:-1], codes.shape[-1] // words, words))
        decode = {"affine": as_float, "mxfp8": E4M3.decode}.get(self.mode, E2M1.decode)
        return decode(unpack(groups, self.bits))

    def factor(self, scales: Array) -> Array:
        """The values of the scales of a float mode."""
        return (E4M3.decode if self.mode == "nvfp4" else decode_exponent)(converted(scales, uint32))

    def values(self, stored: Sequence[Array], dtype: DType, overall: Array | None = None) -> Array:
        """The weights, laid out as `levels` are. `overall` multiplies every scale."""
        codes, *factors = stored
        factors = factors if self.mode == "affine" else [self.factor(factors[0])]
        scale, *bias = (reshaped(converted(x, dtype), (*x.shape, 1, 1)) for x in factors)
        scale = scale if overall is None else scale * overall
        scaled = scale * converted(self.levels(codes), dtype)
        return scaled + bias[0] if bias else scaled


def _over_group(groups: Array, op: str) -> Array:
    return with_unit_axes(reduced(groups, op, [groups.ndim - 1]), [groups.ndim - 1])


def _encode_affine(groups: Array, bits: int) -> tuple[Array, Array, Array]:
    """The extreme of greater size is the bias, and the step is tuned so that zero is a level."""
    low, high, top = _over_group(groups, "min"), _over_group(groups, "max"), 2**bits - 1
    step, rising = maximum((high - low) / top, like(low, 1e-7)), abs_(low) > abs_(high)
    edge, step = select(rising, low, high), select(rising, step, -step)
    steps = round_(edge / step)
    scale = select(steps != 0, edge / select(steps != 0, steps, like(steps, 1)), step)
    bias = select(steps != 0, edge, like(edge, 0))
    codes = minimum(round_((groups - bias) / scale), like(groups, top))
    return converted(codes, uint32), scale, bias  # the conversion saturates at zero


def _encode_floats(groups: Array, format: Format) -> tuple[Array, Array]:
    element = E4M3 if format.mode == "mxfp8" else E2M1
    encode_scale = E4M3.encode if format.mode == "nvfp4" else encode_exponent
    scales = encode_scale(_over_group(abs_(groups), "max") / element.largest)
    factor = format.factor(scales)
    scaled = groups / factor
    # MLX, whose codes these are, drops the sign of an exact zero in the 4-bit formats only.
    vanishes = (factor == 0) | (scaled == 0) if element is E2M1 else factor == 0
    codes = element.encode(select(vanishes, like(groups, 0), scaled))
    return codes, converted(scales, uint8)


def _global_scale(value: ArrayLike, format: Format) -> Array:
    if format.mode != "nvfp4":
        raise ValueError(located(f"global_scale is for nvfp4 mode, not {format.mode}."))
    scale = cast(value, float32)
    require_shapes(scale.size == 1, f"global_scale must be a scalar, not {scale.type}.")
    return reshaped(scale, ())


def quantize(
    w: ArrayLike,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: ArrayLike | None = None,
) -> tuple[Array, ...]:
    """Packed uint32 codes and a scale for each group; in affine mode, a bias for each too.

    affine: groups of 32, 64 (default) or 128; 2, 3, 4 (default), 5, 6 or 8 bits.
    mxfp4, mxfp8: 4- or 8-bit floats in groups of 32, scaled by powers of two.
    nvfp4: 4-bit floats in groups of 16, scaled by 8-bit floats, and by `global_scale` (the largest
        magnitude in `w`) if that is given.
    """
    w, format = as_array(w, "w"), Format.named(mode, group_size, bits)
    if w.dtype not in dtypes.FLOATING:
        raise TypeError(located(f"Only floats can be quantized, not {w.dtype}."))
    require_shapes(
        w.ndim >= 2 and w.shape[-1] % format.group_size == 0,
        f"Cannot quantize a {w.type} array in groups of {format.group_size}.",
        "It needs two or more axes, and the groups must divide the last.",
    )
    outline = (*w.shape[:-1], w.shape[-1] // format.group_size)
    wide = converted(w, dtypes.widened(w.dtype) if mode == "affine" else float32)
    groups = reshaped(wide, (*outline, format.group_size))
    if global_scale is not None:
        largest = _global_scale(global_scale, format)
        groups = groups * select(largest == 0, like(largest, 0), _MAX_NVFP4 / largest)
    if mode == "affine":
        codes, *factors = _encode_affine(groups, format.bits)
        factors = [converted(x, w.dtype) for x in factors]
    else:
        codes, *factors = _encode_floats(groups, format)
    return pack(reshaped(codes, w.shape), format.bits), *(reshaped(x, outline) for x in factors)


def dequantize(
    w: ArrayLike,
    scales: ArrayLike,
    biases: ArrayLike | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: ArrayLike | None = None,
    dtype: Any = None,
) -> Array:
    """The values that `quantize` stored. By default in the type of affine scales, else bfloat16.

    `w`, `scales` and `biases` are its results. `group_size`, `bits`, `mode` and `global_scale` must
    be those that it was given.
    """
    format = Format.named(mode, group_size, bits)
    stored = format.stored(w, scales, biases)
    own = stored[1].dtype if mode == "affine" else dtypes.bfloat16
    dtype = own if dtype is None else dtypes.resolve(dtype)
    if dtype not in dtypes.FLOATING:
        raise TypeError(located(f"dtype must be a floating type, not {dtype}."))
    overall = None if global_scale is None else _global_scale(global_scale, format) / _MAX_NVFP4
    working = dtypes.float64 if dtypes.float64 in (own, dtype) else float32
    values = format.values(stored, working, overall)
    return reshaped(converted(values, dtype), (*stored[0].shape[:-1], format.length(stored[0])))

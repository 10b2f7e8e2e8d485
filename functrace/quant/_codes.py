"""Small floats, and streams of bits. A code is held in the low bits of a uint32."""

import math
from typing import NamedTuple

from functrace.core.array import Array
from functrace.core.dtypes import float32, int32, uint32
from functrace.primitives.indexed import gather
from functrace.primitives.movement import move_axis, positions, reshaped, with_unit_axes
from functrace.primitives.pointwise import abs_, bitcast, converted, like, minimum, round_, select
from functrace.primitives.reductions import sum_over

_FRACTION_BITS, _BIAS = 23, 127  # of float32


class SmallFloat(NamedTuple):
    """A sign, an exponent and a fraction, with subnormals and no infinity."""

    bits: int
    fraction_bits: int
    bias: int
    largest: float
    has_nan: bool  # if so, it has every bit but the sign set

    def encode(self, x: Array) -> Array:
        """The nearest code to each float32, with ties to even. Large values saturate."""
        size, dropped = minimum(abs_(x), like(x, self.largest)), _FRACTION_BITS - self.fraction_bits
        raw = bitcast(size, dtype=uint32)
        rounded = raw + ((1 << dropped - 1) - 1) + (raw >> dropped & 1) >> dropped
        normal = rounded - (_BIAS - self.bias << self.fraction_bits)
        subnormal = converted(round_(size / self._least), uint32)
        code = select(size < 2.0 ** (1 - self.bias), subnormal, normal)
        code = code | bitcast(x, dtype=uint32) >> 31 << self.bits - 1
        return select(x != x, like(code, self._magnitude_mask), code)

    def decode(self, codes: Array) -> Array:
        size, rebias = codes & self._magnitude_mask, _BIAS - self.bias << self.fraction_bits
        normal = bitcast(size + rebias << _FRACTION_BITS - self.fraction_bits, dtype=float32)
        value = select(size < 1 << self.fraction_bits, as_float(size) * self._least, normal)
        if self.has_nan:
            value = select(size == self._magnitude_mask, like(value, math.nan), value)
        return select(codes > self._magnitude_mask, -value, value)

    @property
    def _least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    @property
    def _magnitude_mask(self) -> int:
        return (1 << self.bits - 1) - 1


E2M1 = SmallFloat(bits=4, fraction_bits=1, bias=1, largest=6.0, has_nan=False)
E4M3 = SmallFloat(bits=8, fraction_bits=3, bias=7, largest=448.0, has_nan=True)


def as_float(codes: Array) -> Array:
    """The codes as numbers. Processors convert signed integers faster than unsigned ones."""
    return converted(bitcast(codes, dtype=int32), float32)


def encode_exponent(x: Array) -> Array:
    """The E8M0 code of the least power of two that is at least `x`, a non-negative float32."""
    code = bitcast(abs_(x), dtype=uint32) + ((1 << _FRACTION_BITS) - 1) >> _FRACTION_BITS
    return select(x <= 2.0**-_BIAS, like(code, 0), minimum(code, like(code, 254)))


def decode_exponent(codes: Array) -> Array:
    power = bitcast(codes << _FRACTION_BITS, dtype=float32)
    return select(codes == 0, like(power, 2.0**-_BIAS), power)


def _run(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole words, and the number of those words."""
    return math.lcm(bits, 32) // bits, math.lcm(bits, 32) // 32


def pack(codes: Array, bits: int) -> Array:
    """The last axis as one little-endian stream, in which code i starts at bit i * bits."""
    (count, words), (*batch, length) = _run(bits), codes.shape
    codes = reshaped(codes, (*batch, length // count, 1, count))
    start, word = positions((count,), 0, uint32) * bits, positions((words, 1), 0, uint32) * 32
    # Shifting by 32 or more gives zero, so each word keeps only the bits that fall in it.
    parts = select(start >= word, codes << start - word, codes >> word - start)
    return reshaped(sum_over(parts, [parts.ndim - 1]), (*batch, length * bits // 32))


def unpack(stream: Array, bits: int) -> Array:
    """Undo `pack`. The last axis comes back as two, so that reading a code needs no division."""
    (count, words), (*batch, length) = _run(bits), stream.shape
    start = positions((count,), 0, uint32) * bits
    if words == 1:
        return with_unit_axes(stream, [stream.ndim]) >> start & (1 << bits) - 1
    runs = move_axis(reshaped(stream, (*batch, length // words, words)), -1, 0)
    low, high = (move_axis(gather(runs, (start >> 5) + i), 0, -1) for i in (0, 1))
    return (low >> (start & 31) | high << 32 - (start & 31)) & (1 << bits) - 1

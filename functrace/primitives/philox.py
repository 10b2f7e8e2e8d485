"""The Philox-4x32 generator with 10 rounds (Salmon et al., 2011), from pointwise operations."""

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.primitives import operators as _operators  # noqa: F401
from functrace.primitives.pointwise import converted, select

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _halves(word: Array) -> list[Array]:
    return [converted(half, dtypes.uint32) for half in (word, word >> 32)]


def _block(key: Array, counter: list[Array]) -> list[Array]:
    """Four uint32 from a uint64 key and a counter of four uint32, least significant first."""
    keys, (a, b, c, d) = _halves(key), counter
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = (
            _halves(converted(x, dtypes.uint64) * factor) for x, factor in zip((a, c), _MULTIPLIERS)
        )
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [half + step for half, step in zip(keys, _KEY_STEPS)]
    return [a, b, c, d]


def items_per_block(dtype: DType) -> int:
    """A type of under 32 bits takes a whole 32-bit number, and drops the rest."""
    return 2 if dtype.itemsize == 8 else 4


def philox_bits(key: Array, start: Array, index: Array, dtype: DType) -> Array:
    """Item `index` of a stream of unsigned `dtype`. The operands are uint64.

    As in XLA, the 128-bit counter starts with `key` as its upper half and `start` as its lower.
    """
    low = start + index // items_per_block(dtype)
    a, b, c, d = _block(key, _halves(low) + _halves(key + converted(low < start, dtypes.uint64)))
    is_odd = index & 1 == 1
    if dtype == dtypes.uint64:
        low, high = (converted(select(is_odd, *pair), dtype) for pair in ((c, a), (d, b)))
        return high << 32 | low
    return converted(select(index & 2 == 2, select(is_odd, d, c), select(is_odd, b, a)), dtype)

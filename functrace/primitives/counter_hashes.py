"""Keyed hashes of counters from pointwise operations (Salmon et al., 2011).

Keys, counters and results are lists of uint32 arrays. Threefry-2x32, which nearly every program
uses, is a primitive of its own.
"""

import functools
import operator

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.primitives import operators as _operators  # noqa: F401
from functrace.primitives.pointwise import converted, select

_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROTATIONS = (10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)
_PARITY = 0x1BD11BDA


def low_and_high(word: Array) -> list[Array]:
    """The halves of a uint64."""
    return [converted(half, dtypes.uint32) for half in (word, word >> 32)]


def _product(x: Array, factor: int) -> list[Array]:
    return low_and_high(converted(x, dtypes.uint64) * factor)


def philox2x32(keys: list[Array], counter: list[Array]) -> list[Array]:
    """Two words from a key of one and a counter of two, in 10 rounds."""
    (key,), (a, b) = keys, counter
    for _ in range(10):
        low, high = _product(a, 0xD256D193)
        a, b, key = high ^ b ^ key, low, key + _KEY_STEPS[0]
    return [a, b]


def philox4x32(keys: list[Array], counter: list[Array]) -> list[Array]:
    """Four words from a key of two and a counter of four, in 10 rounds."""
    a, b, c, d = counter
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = _product(a, 0xD2511F53), _product(c, 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [half + step for half, step in zip(keys, _KEY_STEPS)]
    return [a, b, c, d]


def threefry4x32(keys: list[Array], counter: list[Array]) -> list[Array]:
    """Four words from a key of four and a counter of four, in 20 rounds."""
    schedule = [*keys, functools.reduce(operator.xor, keys) ^ _PARITY]
    x = list(map(operator.add, counter, keys))
    for step in range(20):
        partners = (3, 1) if step % 2 else (1, 3)
        for i, j, distance in zip((0, 2), partners, _ROTATIONS[step % 8]):
            x[i] = x[i] + x[j]
            x[j] = (x[j] << distance | x[j] >> 32 - distance) ^ x[i]
        if step % 4 == 3:
            group = step // 4 + 1
            x = [word + schedule[(group + place) % 5] for place, word in enumerate(x)]
            x[3] = x[3] + group
    return x


def items_per_block(dtype: DType) -> int:
    """A type of under 32 bits takes a whole 32-bit number, and drops the rest."""
    return 2 if dtype.itemsize == 8 else 4


def philox_bits(key: Array, start: Array, index: Array, dtype: DType) -> Array:
    """Item `index` of a stream of unsigned `dtype`. The operands are uint64.

    As in XLA, the 128-bit counter starts with `key` as its upper half and `start` as its lower.
    """
    low = start + index // items_per_block(dtype)
    high = key + converted(low < start, dtypes.uint64)
    a, b, c, d = philox4x32(low_and_high(key), low_and_high(low) + low_and_high(high))
    is_odd = index & 1 == 1
    if dtype == dtypes.uint64:
        low, high = (converted(select(is_odd, *pair), dtype) for pair in ((c, a), (d, b)))
        return high << 32 | low
    return converted(select(index & 2 == 2, select(is_odd, d, c), select(is_odd, b, a)), dtype)

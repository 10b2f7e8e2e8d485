"""The generators behind random keys, with the streams that JAX's have on a CPU.

A key's state is one or two uint64 words. Every function here is pointwise in the state and in the
position that is asked for, so a draw fuses into whatever consumes it, and `vmap` changes no value.
"""

import abc
import functools
import operator
from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.primitives.counter_hashes import (
    low_and_high,
    philox2x32,
    philox4x32,
    philox_bits,
    threefry4x32,
)
from functrace.primitives.pointwise import converted, like, select, threefry

Words = tuple[Array, ...]
_LOW = 0xFFFFFFFF


def _hashed_pair(word: Array, first: Array, count: int) -> Array:
    """Of `count` 32-bit counters, the hash of `first` and its partner in the second half."""
    second = first + ceil_div(count, 2)
    return threefry(word, first << 32 | select(second < count, second, like(second, 0)))


def _from_halves(word: Array, index: Array, count: int) -> Array:
    """Item `index` of `count` 32-bit numbers, in the stream that is not partitionable."""
    if count > _LOW:
        problem = "With threefry_partitionable=False, a draw must take under 2**32 words of bits."
        raise NotImplementedError(located(problem, "Split the key, and draw in parts."))
    is_first = index < (half := ceil_div(count, 2))
    hashed = _hashed_pair(word, select(is_first, index, index - half), count)
    return select(is_first, hashed >> 32, hashed & _LOW)


def halves_of(words: Words, count: int) -> list[Array]:
    """The last `count` uint32 in these words, highest first."""
    return [half for word in words for half in low_and_high(word)[::-1]][-count:]


def words_from(halves: Sequence[Array]) -> Words:
    """The inverse of `halves_of`."""
    wide = [converted(half, dtypes.uint64) for half in halves]
    return tuple(a << 32 | b for a, b in zip(wide[::2], wide[1::2])) or tuple(wide)


class Generator(abc.ABC):
    """Seeds, positions and the data to fold in are uint64."""

    name: str
    dtype: DType

    @property
    def raw_length(self) -> int:
        """The number of uint32 in a raw key."""
        return self.dtype.itemsize // 4

    @abc.abstractmethod
    def seeded(self, seed: Array) -> Words: ...

    @abc.abstractmethod
    def folded_in(self, key: Words, data: Array) -> Words: ...

    @abc.abstractmethod
    def child(self, key: Words, index: Array, count: int) -> Words:
        """Item `index` of a split into `count` keys."""

    @abc.abstractmethod
    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        """Item `index` of a draw of `count`: of type `dtype`, or a uint64 to be folded to that."""


class Threefry(Generator):
    """The default generator: item i of a draw or a split is the hash of i."""

    name, dtype = "threefry2x32", dtypes.KEY

    def seeded(self, seed: Array) -> Words:
        return (seed,) * (self.dtype.itemsize // 8)

    def folded_in(self, key: Words, data: Array) -> Words:
        return tuple(threefry(word, data) for word in key)

    def child(self, key: Words, index: Array, count: int) -> Words:
        if config.threefry_partitionable:
            return tuple(threefry(word, index) for word in key)
        half = lambda word, which: _from_halves(word, 2 * index + which, 2 * count)
        return tuple(half(word, 0) << 32 | half(word, 1) for word in key)

    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        if config.threefry_partitionable:
            return threefry(key[0], index)
        if dtype == dtypes.uint64:
            return _from_halves(key[0], index, 2 * count) << 32 | _from_halves(
                key[0], index + count, 2 * count
            )
        each = 4 // dtype.itemsize
        word = _from_halves(key[0], index // each, ceil_div(count, each))
        return converted(word >> index % each * (8 * dtype.itemsize), dtype)


class Rbg(Threefry):
    """Two Threefry keys for splitting, which together are the state of Philox for drawing."""

    name, dtype = "rbg", dtypes.RBG_KEY

    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        first, second = (word << 32 | word >> 32 for word in key)  # Philox has the low half first
        return philox_bits(first, second, index, dtype)


class UnsafeRbg(Rbg):
    """Splits with Philox too: a new key is one block in ten of the stream."""

    name, dtype = "unsafe_rbg", dtypes.UNSAFE_RBG_KEY

    def _block(self, key: Words, index: Array) -> Words:
        halves = (self.bits(key, 2 * index + which, 0, dtypes.uint64) for which in (0, 1))
        return tuple(half << 32 | half >> 32 for half in halves)

    def folded_in(self, key: Words, data: Array) -> Words:
        block = self._block(self.seeded(data), scalar(9, dtypes.uint64))
        return tuple(word ^ other for word, other in zip(key, block))

    def child(self, key: Words, index: Array, count: int) -> Words:
        return self._block(key, 10 * index)


class _BlockHash(Generator):
    """Draws count in the first two words of a block, and splits in the last two."""

    width: int  # of a block, in uint32
    hash: Callable[[list[Array], list[Array]], list[Array]]

    def _block(self, key: Words, index: Array, *, first: bool) -> list[Array]:
        counter, rest = halves_of((index,), 2), [scalar(0, dtypes.uint32)] * (self.width - 2)
        return self.hash(
            halves_of(key, self.raw_length), counter + rest if first else rest + counter
        )

    def seeded(self, seed: Array) -> Words:
        return words_from(self._block((like(seed, 0),), seed, first=True)[: self.raw_length])

    def folded_in(self, key: Words, data: Array) -> Words:
        return self.child(key, data, 0)

    def child(self, key: Words, index: Array, count: int) -> Words:
        return words_from(self._block(key, index, first=False)[: self.raw_length])

    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        return functools.reduce(operator.xor, words_from(self._block(key, index, first=True)))


class Philox2(_BlockHash):
    name, dtype, width, hash = "philox2x32", dtypes.PHILOX2_KEY, 2, staticmethod(philox2x32)


class Philox4(_BlockHash):
    name, dtype, width, hash = "philox4x32", dtypes.PHILOX4_KEY, 4, staticmethod(philox4x32)

    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        first, second = words_from(self._block(key, index, first=True))
        return first if dtype == dtypes.uint64 else first ^ second


class Threefry4(_BlockHash):
    name, dtype, width, hash = "threefry4x32", dtypes.THREEFRY4_KEY, 4, staticmethod(threefry4x32)

    def seeded(self, seed: Array) -> Words:
        return self.child((seed, like(seed, 0)), like(seed, 0), 0)


_KINDS = Threefry, Threefry4, Philox2, Philox4, Rbg, UnsafeRbg
GENERATORS: dict[str, Generator] = {kind.name: kind() for kind in _KINDS}
GENERATOR_OF = {generator.dtype: generator for generator in GENERATORS.values()}

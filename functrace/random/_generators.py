"""The generators behind random keys, with the streams that JAX's have on a CPU.

A key's state is one or two uint64 words. Every function here is pointwise in the state and in the
position that is asked for, so a draw fuses into whatever consumes it, and `vmap` changes no value.
"""

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.primitives.philox import philox_bits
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


class Threefry:
    """The default generator: item i of a draw or a split is the hash of i."""

    name, dtype = "threefry2x32", dtypes.KEY

    def seeded(self, seed: Array) -> Words:
        return (seed,) * (self.dtype.itemsize // 8)

    def folded_in(self, key: Words, data: Array) -> Words:
        return tuple(threefry(word, data) for word in key)

    def child(self, key: Words, index: Array, count: int) -> Words:
        """Item `index` of a split into `count` keys."""
        if config.threefry_partitionable:
            return tuple(threefry(word, index) for word in key)
        half = lambda word, which: _from_halves(word, 2 * index + which, 2 * count)
        return tuple(half(word, 0) << 32 | half(word, 1) for word in key)

    def bits(self, key: Words, index: Array, count: int, dtype: DType) -> Array:
        """Item `index` of a draw of `count`: of type `dtype`, or a uint64 to be folded to that."""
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


Generator = Threefry
GENERATORS = {generator.name: generator for generator in (Threefry(), Rbg(), UnsafeRbg())}
GENERATOR_OF = {generator.dtype: generator for generator in GENERATORS.values()}

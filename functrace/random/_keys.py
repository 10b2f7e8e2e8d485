"""Random keys, typed and raw, and the stream of bits that each one names.

A typed key is a scalar of type `dtypes.KEY`; a raw key is the same 64 bits as `uint32[2]`. Element
i of any draw is the hash of i under the key, so a draw fuses into whatever consumes it.
"""

import math
import operator
from collections.abc import Sequence, Set
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness, scalar
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import Shape
from functrace.primitives.movement import iota, reshaped, slice_axis, stacked
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import bitcast, cloned, converted, threefry
from functrace.random._reuse import note_fold, note_split, spend

__all__ = [
    "PRNGKey",
    "bits",
    "clone",
    "fold_in",
    "key",
    "key_data",
    "key_dtype",
    "key_impl",
    "split",
    "wrap_key_data",
]

ShapeLike = int | Sequence[int]
_GENERATOR = "threefry2x32"


def as_shape(shape: Any) -> Shape:
    lengths = [shape] if isinstance(shape, int) or getattr(shape, "ndim", 1) == 0 else shape
    return tuple(map(operator.index, lengths))


def requested_dtype(name: str, dtype: Any, default: DType, allowed: Set[DType]) -> DType:
    """The type that the `dtype` argument of the sampler `name` asks for."""
    dtype = dtypes.canonicalize(default) if dtype is None else dtypes.resolve(dtype)
    if dtype not in allowed:
        listed = ", ".join(sorted(map(str, allowed)))
        raise ValueError(located(f"The dtype of {name} cannot be {dtype}.", f"Use: {listed}."))
    return dtype


def _require_threefry(impl: Any, dtype: Any = None) -> None:
    if impl not in (None, _GENERATOR) or not (dtype is None or dtype is dtypes.KEY):
        problem = f"The random generator {impl or dtype!r} is not available."
        raise ValueError(located(problem, f"Leave out `impl`, or pass {_GENERATOR!r}."))


def _words(keys: ArrayLike) -> Array:
    """Keys of either kind as uint64."""
    keys = as_array(keys, "The argument `key`")
    if keys.dtype is dtypes.KEY:
        return bitcast(keys, dtype=dtypes.uint64)
    if keys.dtype != dtypes.uint32 or keys.shape[-1:] != (2,):
        problem = f"The argument `key` must be a random key, not a {keys.type} array."
        raise TypeError(located(problem, "Make one with random.key(seed)."))
    wide = converted(keys, dtypes.uint64)
    high, low = (slice_axis(wide, keys.ndim - 1, i, i + 1) for i in (0, 1))
    return reshaped(high << 32 | low, keys.shape[:-1])


def _raw(words: Array) -> Array:
    return stacked([converted(half, dtypes.uint32) for half in (words >> 32, words)], words.ndim)


def _same_kind(words: Array, key: ArrayLike) -> Array:
    typed = dtype_and_weakness(key)[0] is dtypes.KEY
    return bitcast(words, dtype=dtypes.KEY) if typed else _raw(words)


def key_word(key: ArrayLike) -> Array:
    """One key of either kind, as a uint64 scalar."""
    word = _words(key)
    if word.ndim:
        problem = f"The argument `key` must be one key, not an array of {word.shape} keys."
        raise ValueError(located(problem, "Index it, or map over it with vmap."))
    return word


def hashes(key: ArrayLike, shape: Shape) -> Array:
    """64 random bits for each element of `shape`."""
    spend(key, shape)
    counters = reshaped(iota(size=math.prod(shape), dtype=dtypes.uint64), shape)
    return threefry(key_word(key), counters)


def child(words: Array, index: int) -> Array:
    """`split(key)[index]`, for any number of keys held as uint64."""
    return threefry(words, scalar(index, dtypes.uint64))


def subkeys(key: ArrayLike, count: int = 2) -> list[Array]:
    """The items of `split(key, count)` as typed keys, with no array in between."""
    spend(key, count)
    word = key_word(key)
    return [bitcast(child(word, index), dtype=dtypes.KEY) for index in range(count)]


def folded(words: Array, dtype: DType) -> Array:
    """Hashes as unsigned integers of this type."""
    if dtype == dtypes.uint64:
        return words
    return converted(converted(words >> 32, dtypes.uint32) ^ converted(words, dtypes.uint32), dtype)


def _seed_word(seed: ArrayLike) -> Array:
    if isinstance(seed, int):
        if not -(2**63) <= seed < 2**63:
            raise OverflowError(located(f"The seed {seed} does not fit in 64 bits."))
        seed = scalar(seed % 2 ** (8 * dtypes.default_int().itemsize), dtypes.uint64)
    seed = as_array(seed, "The argument `seed`")
    if seed.ndim or seed.dtype not in dtypes.INTEGER:
        problem = f"The argument `seed` must be an integer scalar, not {seed.type}."
        raise TypeError(located(problem, "Use vmap to make many keys from an array of seeds."))
    return converted(converted(seed, dtypes.uint32) if seed.itemsize < 8 else seed, dtypes.uint64)


def key(seed: ArrayLike, *, impl: str | None = None, dtype: Any = None) -> Array:
    """A typed random key from an integer. The same key always gives the same numbers.

    >>> key_data(key(7)).tolist()
    [0, 7]
    """
    _require_threefry(impl, dtype)
    return bitcast(_seed_word(seed), dtype=dtypes.KEY)


def PRNGKey(seed: ArrayLike, *, impl: str | None = None) -> Array:
    """A raw random key: the bits of `key(seed)` as `uint32[2]`."""
    return key_data(key(seed, impl=impl))


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` independent keys of the same kind as `key`. `num` may be a shape."""
    result = _same_kind(hashes(key, shape := as_shape(num)), key)
    note_split(result, key, shape)
    return result


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """An independent key for each 32-bit integer `data`, such as a step number."""
    word = cast(data, dtypes.uint32)
    if word.ndim:
        problem = f"The argument `data` of fold_in must be a scalar, not of shape {word.shape}."
        raise TypeError(located(problem, "Map over it with vmap."))
    result = _same_kind(threefry(key_word(key), converted(word, dtypes.uint64)), key)
    note_fold(result, key, data)
    return result


def clone(key: ArrayLike) -> Array:
    """The same key. It tells a reader, and the warning, that it is used twice on purpose."""
    return _same_kind(cloned(_words(key)), key)


def key_data(keys: ArrayLike) -> Array:
    """The bits of some keys, as uint32 with a last axis of length 2."""
    return _raw(_words(keys))


def wrap_key_data(
    key_bits_array: ArrayLike, *, impl: str | None = None, dtype: Any = None
) -> Array:
    """Typed keys from their bits: the inverse of `key_data`."""
    _require_threefry(impl, dtype)
    return bitcast(_words(key_bits_array), dtype=dtypes.KEY)


def key_impl(keys: ArrayLike) -> str:
    """The name of the generator behind some keys. There is only one."""
    _words(keys)
    return _GENERATOR


def key_dtype(impl_spec: str | None = None) -> DType:
    """The element type of typed keys."""
    _require_threefry(impl_spec)
    return dtypes.KEY


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Unsigned integers whose bits are all uniform and independent."""
    dtype = requested_dtype("bits", dtype, dtypes.uint64, dtypes.UNSIGNED)
    return folded(hashes(key, as_shape(shape)), dtype)

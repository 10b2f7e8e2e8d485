"""Random keys, typed and raw, and the stream of bits that each one names.

A typed key is a scalar whose type names its generator. A raw key is the same bits as a uint32
vector, and belongs to the generator that the setting `default_prng_impl` names.
"""

import math
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness, scalar
from functrace.core.dimensions import as_dimension, is_integer
from functrace.core.dtypes import DType
from functrace.core.errors import located, warn
from functrace.core.settings import config
from functrace.core.types import Shape
from functrace.primitives.movement import iota, reshaped, slice_axis, stacked
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import cloned, converted, threefry
from functrace.primitives.wide_keys import keys_from, words_of
from functrace.random._generators import (
    GENERATOR_OF,
    GENERATORS,
    Generator,
    Words,
    halves_of,
    words_from,
)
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


def as_shape(shape: Any) -> Shape:
    lengths = [shape] if is_integer(shape) or getattr(shape, "ndim", 1) == 0 else shape
    return tuple(map(as_dimension, lengths))


def requested_dtype(name: str, dtype: Any, default: DType, allowed: Set[DType]) -> DType:
    """The type that the `dtype` argument of the sampler `name` asks for."""
    dtype = dtypes.canonicalize(default) if dtype is None else dtypes.resolve(dtype)
    if dtype not in allowed or dtype in dtypes.NARROW:
        listed = ", ".join(sorted(map(str, allowed - dtypes.NARROW)))
        raise ValueError(located(f"The dtype of {name} cannot be {dtype}.", f"Use: {listed}."))
    return dtype


def _generator(impl: Any = None, dtype: Any = None) -> Generator:
    """The generator that is asked for by name or by its keys' type, or else the default."""
    if impl is not None and dtype is not None:
        raise ValueError(located("A generator is chosen by `impl` or by `dtype`, not by both."))
    asked = config.default_prng_impl if impl is None and dtype is None else impl or dtype
    if not isinstance(asked, (str, dtypes.KeyDType)) and dtype is None:
        raise TypeError(located(f"The argument `impl` must be a generator's name, not {impl!r}."))
    if (found := GENERATORS.get(asked) or GENERATOR_OF.get(asked)) is None:
        problem = f"The random generator {asked!r} is not available."
        raise ValueError(located(problem, f"Use one of {list(GENERATORS)}."))
    return found


class Keys(NamedTuple):
    """An array of keys, taken apart."""

    generator: Generator
    words: Words

    def child(self, index: int, count: int = 2) -> "Keys":
        """`split(key, count)[index]` of each key."""
        place = scalar(index, dtypes.uint64)
        return Keys(self.generator, self.generator.child(self.words, place, count))

    def one_hash(self, dtype: DType) -> Array:
        """`hashes(key, (), dtype)` of each key."""
        return self.generator.bits(self.words, scalar(0, dtypes.uint64), 1, dtype)

    def typed(self) -> Array:
        return keys_from(self.words, self.generator.dtype)

    def raw(self) -> Array:
        halves = halves_of(self.words, self.generator.raw_length)
        return stacked(halves, halves[0].ndim)

    def in_form_of(self, key: ArrayLike) -> Array:
        return self.typed() if dtype_and_weakness(key)[0] in dtypes.KEYS else self.raw()


def _unpacked(keys: ArrayLike, if_raw: Generator | None = None) -> Keys:
    keys = as_array(keys, "The argument `key`")
    if keys.dtype in dtypes.KEYS:
        return Keys(GENERATOR_OF[keys.dtype], words_of(keys))
    generator = if_raw or GENERATORS[config.default_prng_impl]
    length = generator.raw_length
    if keys.dtype != dtypes.uint32 or keys.shape[-1:] != (length,):
        problem = f"The argument `key` must be a random key, not a {keys.type} array."
        remedy = f"Make one with random.key(seed). A raw {generator.name} key is uint32[{length}]."
        raise TypeError(located(problem, remedy))
    if config.legacy_prng_key != "allow" and not if_raw:
        problem = "A raw random key is used (legacy_prng_key). Make a typed one with random.key."
        if config.legacy_prng_key == "error":
            raise ValueError(located(problem))
        warn(UserWarning, problem)
    wide = converted(keys, dtypes.uint64)
    halves = [slice_axis(wide, keys.ndim - 1, i, i + 1) for i in range(length)]
    return Keys(generator, tuple(reshaped(word, keys.shape[:-1]) for word in words_from(halves)))


def _one(key: ArrayLike) -> Keys:
    keys = _unpacked(key)
    if shape := keys.words[0].shape:
        problem = f"The argument `key` must be one key, not an array of {shape} keys."
        raise ValueError(located(problem, "Index it, or map over it with vmap."))
    return keys


def _counters(shape: Shape) -> Array:
    return reshaped(iota(size=math.prod(shape), dtype=dtypes.uint64), shape)


def hashes(key: ArrayLike, shape: Shape, dtype: DType) -> Array:
    """For each element of `shape`, random bits that `folded` makes the unsigned `dtype`."""
    spend(key, shape)
    counters, (generator, words) = _counters(shape), _one(key)
    return generator.bits(words, counters, math.prod(shape), dtype)


def spare_bits(key: ArrayLike, drawn: Array) -> Array:
    """For each element of `drawn = hashes(key, shape, uint32)`, 32 bits that are independent."""
    if drawn.dtype != dtypes.uint64:  # counters that no draw or split reaches
        drawn = threefry(_one(key).words[-1], ~_counters(drawn.shape))
    return converted(drawn, dtypes.uint32)


def split_keys(key: ArrayLike, shape: Shape) -> Keys:
    """`split(key, shape)`, still taken apart."""
    spend(key, shape)
    counters, (generator, words) = _counters(shape), _one(key)
    return Keys(generator, generator.child(words, counters, math.prod(shape)))


def subkeys(key: ArrayLike, count: int = 2) -> list[Array]:
    """The items of `split(key, count)` as typed keys, with no array in between."""
    spend(key, count)
    parent = _one(key)
    return [parent.child(index, count).typed() for index in range(count)]


def typed_key(key: ArrayLike) -> Array:
    """A key of either form as a typed one."""
    return _unpacked(key).typed()


def folded(words: Array, dtype: DType) -> Array:
    """Hashes as unsigned integers of this type."""
    if words.dtype == dtype:
        return words
    return converted(converted(words >> 32, dtypes.uint32) ^ converted(words, dtypes.uint32), dtype)


def _seed_word(seed: ArrayLike) -> Array:
    if isinstance(seed, int):
        if not -(2**63) <= seed < 2**63:
            raise OverflowError(located(f"The seed {seed} does not fit in 64 bits."))
        modulus = 2 ** (8 * dtypes.default_int().itemsize)
        return scalar((seed + config.random_seed_offset) % modulus, dtypes.uint64)
    seed = as_array(seed, "The argument `seed`")
    if seed.ndim or seed.dtype not in dtypes.INTEGER:
        problem = f"The argument `seed` must be an integer scalar, not {seed.type}."
        raise TypeError(located(problem, "Use vmap to make many keys from an array of seeds."))
    seed = seed + config.random_seed_offset if config.random_seed_offset else seed
    return converted(converted(seed, dtypes.uint32) if seed.itemsize < 8 else seed, dtypes.uint64)


def key(seed: ArrayLike, *, impl: str | None = None, dtype: Any = None) -> Array:
    """A typed random key from an integer. The same key always gives the same numbers.

    `impl` is "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg" or "unsafe_rbg".
    The default is the setting `default_prng_impl`.

    >>> key_data(key(7)).tolist()
    [0, 7]
    """
    generator = _generator(impl, dtype)
    return Keys(generator, generator.seeded(_seed_word(seed))).typed()


def PRNGKey(seed: ArrayLike, *, impl: str | None = None) -> Array:
    """A raw random key: the bits of `key(seed)` as a uint32 vector, of length 2 by default.

    It draws the same numbers as `key(seed)`. Prefer that in new code, as a typed key cannot be
    mistaken for data. `impl` is as in `key`.

    >>> ft.random.PRNGKey(7)
    Array([0, 7], dtype=uint32)
    """
    typed = key(seed, impl=impl)
    return typed if config.enable_custom_prng else key_data(typed)


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` independent keys of the same kind as `key`. `num` may be a shape.

    A key gives the same numbers each time it is used, so split it to get one for each draw, and do
    not use `key` itself again. The new keys lie along the leading axes of the result.

    >>> key, subkey = ft.random.split(ft.random.key(0))
    >>> ft.random.split(key, (2, 3)).shape
    (2, 3)
    """
    result = split_keys(key, shape := as_shape(num)).in_form_of(key)
    note_split(result, key, shape)
    return result


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """An independent key for each 32-bit integer `data`, such as a step number.

    `data` is a scalar, and may be traced. Unlike `split`, it needs no count in advance, and no key
    has to be carried from step to step.

    >>> key = ft.random.key(0)
    >>> [ft.random.randint(ft.random.fold_in(key, step), (), 0, 100).item() for step in (0, 1, 0)]
    [91, 22, 91]
    """
    word = cast(data, dtypes.uint32)
    if word.ndim:
        problem = f"The argument `data` of fold_in must be a scalar, not of shape {word.shape}."
        raise TypeError(located(problem, "Map over it with vmap."))
    generator, words = _one(key)
    words = generator.folded_in(words, converted(word, dtypes.uint64))
    result = Keys(generator, words).in_form_of(key)
    note_fold(result, key, data)
    return result


def clone(key: ArrayLike) -> Array:
    """The same key. It tells a reader, and the warning, that it is used twice on purpose."""
    generator, words = _unpacked(key)
    return Keys(generator, tuple(map(cloned, words))).in_form_of(key)


def key_data(keys: ArrayLike) -> Array:
    """The bits of some keys, as uint32 with a last axis whose length is 2 by default."""
    return _unpacked(keys).raw()


def wrap_key_data(
    key_bits_array: ArrayLike, *, impl: str | None = None, dtype: Any = None
) -> Array:
    """Typed keys from their bits: the inverse of `key_data`.

    The last axis holds each key's words. `impl` or `dtype` names the generator, if it is not the
    default one.
    """
    return _unpacked(key_bits_array, _generator(impl, dtype)).typed()


def key_impl(keys: ArrayLike) -> str:
    """The name of the generator behind some keys."""
    return _unpacked(keys).generator.name


def key_dtype(impl_spec: str | None = None) -> DType:
    """The element type of the typed keys of the generator `impl_spec`, or of the default one."""
    return _generator(impl_spec).dtype


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Unsigned integers whose bits are all uniform and independent."""
    dtype = requested_dtype("bits", dtype, dtypes.uint64, dtypes.UNSIGNED)
    return folded(hashes(key, as_shape(shape), dtype), dtype)

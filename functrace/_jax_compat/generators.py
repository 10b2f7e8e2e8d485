"""The hash and the seeding behind random keys, in JAX's terms."""

import functools
from typing import Any

from functrace import numpy as jnp
from functrace import random
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.primitives.pointwise import threefry
from functrace.random._generators import halves_of, words_from
from functrace.transforms.batching.api import vmap


def seed_with_impl(impl: str, seed: Any) -> Array:
    """A key of that generator for each of an array of seeds."""
    make: Any = functools.partial(random.key, impl=impl)
    for _ in range(jnp.ndim(seed)):
        make = vmap(make)
    return make(seed)


def random_seed(seeds: Any, impl: str) -> Array:
    """The same as `seed_with_impl(impl, seeds)`."""
    return seed_with_impl(impl, seeds)


def threefry_2x32(keypair: Any, count: Any) -> Array:
    """Threefry hashes of uint32 counters. Each of the first half pairs with one of the second."""
    high, low, count = map(as_array, (*keypair, count))
    if {high.dtype, low.dtype, count.dtype} != {dtypes.uint32}:
        raise TypeError(located("threefry_2x32 needs a key and counters of type uint32."))
    first, second = jnp.pad(count.ravel(), (0, count.size % 2)).reshape(2, (count.size + 1) // 2)
    hashed = threefry(*words_from([high, low]), *words_from([first, second]))
    return jnp.concatenate(halves_of((hashed,), 2))[: count.size].reshape(count.shape)

"""`jax.extend.random`. A generator is known by its name, and no others can be defined."""
# ruff: noqa: F401

from functrace._jax_compat.absent import absent
from functrace._jax_compat.generators import random_seed, seed_with_impl, threefry_2x32

threefry_prng_impl, rbg_prng_impl, unsafe_rbg_prng_impl = "threefry2x32", "rbg", "unsafe_rbg"
define_prng_impl = absent(
    "jax.extend.random.define_prng_impl", "Choose one of the generators that random.key lists."
)

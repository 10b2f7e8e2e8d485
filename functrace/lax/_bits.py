"""Random bits from a counter, and the upper half of a product."""

import enum
import math
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.types import ceil_div
from functrace.lax._arguments import integer_array, integers, same_type
from functrace.numpy._conversion import reinterpreted
from functrace.primitives.counter_hashes import items_per_block, philox_bits
from functrace.primitives.movement import iota, reshaped, stacked
from functrace.primitives.pointwise import converted, like, select

__all__ = ["RandomAlgorithm", "mulhi", "rng_bit_generator"]


class RandomAlgorithm(enum.IntEnum):
    """The generator of `rng_bit_generator`. The default is Philox, on every device."""

    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2


def rng_bit_generator(
    key: ArrayLike,
    shape: Any,
    dtype: Any = dtypes.uint32,
    algorithm: RandomAlgorithm = RandomAlgorithm.RNG_DEFAULT,
) -> tuple[Array, Array]:
    """The next state and an array of random bits, from a state of `uint32[4]` or `uint64[2]`.

    The bits are those that JAX gives on a CPU.
    """
    state, shape, dtype = as_array(key, "`key`"), integers(shape), dtypes.resolve(dtype)
    if (state.dtype, state.shape) not in ((dtypes.uint32, (4,)), (dtypes.uint64, (2,))):
        raise TypeError(located(f"`key` must be uint32[4] or uint64[2], not {state.type}."))
    if dtype not in dtypes.UNSIGNED:
        raise TypeError(located(f"rng_bit_generator makes unsigned integers, not {dtype}."))
    if RandomAlgorithm(algorithm) is RandomAlgorithm.RNG_THREE_FRY:
        problem = "rng_bit_generator has only the Philox algorithm."
        raise NotImplementedError(located(problem, "For Threefry, use random.bits."))
    (fixed, counter), size = reinterpreted(state, dtypes.uint64), math.prod(shape)
    bits = philox_bits(fixed, counter, reshaped(iota(size=size, dtype=dtypes.uint64), shape), dtype)
    advanced = stacked([fixed, counter + ceil_div(size, items_per_block(dtype))], 0)
    return reinterpreted(advanced, state.dtype), bits


def mulhi(x: ArrayLike, y: ArrayLike) -> Array:
    """Elementwise, the upper half of the product of two integers in twice their width."""
    x, y = same_type("mulhi", integer_array(x, "`x`"), y)
    integer_array(y, "`y`")
    if x.itemsize < 8:
        wide = dtypes.int64 if x.dtype in dtypes.SIGNED else dtypes.uint64
        product = converted(x, wide) * converted(y, wide) >> 8 * x.itemsize
        return converted(product, x.dtype, x.weak_type and y.weak_type)
    a, b = converted(x, dtypes.uint64), converted(y, dtypes.uint64)
    (a0, a1), (b0, b1) = ((word & 0xFFFFFFFF, word >> 32) for word in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
    if x.dtype in dtypes.SIGNED:  # read as unsigned, a negative number is 2**64 too great
        high = high - select(x < 0, b, like(b, 0)) - select(y < 0, a, like(a, 0))
    return converted(high, x.dtype)

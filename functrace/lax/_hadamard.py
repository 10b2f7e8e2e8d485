"""The fast Hadamard transform, as a few small matrix products."""

import functools
import math

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, from_numpy
from functrace.core.types import ceil_div
from functrace.primitives.matmul import contract
from functrace.primitives.movement import require_shapes, reshaped
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import converted

__all__ = ["hadamard_transform"]

# The rows of the Hadamard matrices of orders that are not powers of two. A set bit j means -1 in
# column j. Such matrices are not unique; these give the same transform as MLX.
_NEGATIVE_ENTRIES = {
    12: ("002 aab 3c8 96e f20 5ba c8c 6e6 23c b96 8f0 e5a "),
    20: (
        "933de 2e3bd 5477b a0ef7 499ef 637c1 c6ba2 8d764 1aee8 359f0 0fa53 174a7 26d4e 45e9c "
        "83d39 f7a6d ef4fa dedd5 bdf8b 7bf36 "
    ),
    28: (
        "cd69e7e 9ad7c7d 37ab8fb 6d571f7 d8ae3ef b3587df 66b4f3f b467f43 6acbe87 d593d8e "
        "ab27b9c 564f7b8 ac9aff0 5b31fe1 87fb325 0ff66ca 1decd95 39ddb2a 71bf654 e17eca9 "
        "c2fd9d2 fcf1299 fbe2532 f7c4ae4 ef8d549 df1ea13 be3d4a6 7e7a94c "
    ),
}
_MAX_BITS_PER_FACTOR = 6


@functools.cache
def _matrix(order: int) -> np.ndarray:
    if order in _NEGATIVE_ENTRIES:
        rows = np.array([[int(row, 16)] for row in _NEGATIVE_ENTRIES[order].split()])
        return 1 - 2 * (rows >> np.arange(order) & 1)
    return np.kron([[1, 1], [1, -1]], _matrix(order // 2)) if order > 1 else np.ones((1, 1), int)


def hadamard_transform(x: ArrayLike, scale: ArrayLike | None = None) -> Array:
    """scale * H x along the last axis, whose length n is 1, 12, 20 or 28 times a power of two.

    The default scale, 1 / sqrt(n), makes the transform orthogonal.
    """
    (x,) = promote(x, to=dtypes.to_inexact)
    length = x.shape[-1] if x.ndim else 0
    bases = [
        m for m in (1, *_NEGATIVE_ENTRIES) if length % m == 0 and (length // m).bit_count() == 1
    ]
    problem = f"hadamard_transform cannot transform the last axis of a {x.type} array."
    require_shapes(bool(bases), problem, "Its length must be 1, 12, 20 or 28 times a power of two.")
    bits = (length // bases[0]).bit_length() - 1
    count = ceil_div(bits, _MAX_BITS_PER_FACTOR)
    factors = [m for m in bases if m > 1] + [1 << (bits + i) // count for i in range(count)]
    dtype = dtypes.widened(x.dtype)
    y = reshaped(converted(x, dtype), (x.size // length, *factors))
    for order in factors:  # H is their Kronecker product; each step moves its axis to the end
        y = contract(y, from_numpy(_matrix(order), dtype), ([1], [1]), precision="highest")
    y = y * cast(1 / math.sqrt(length) if scale is None else scale, dtype)
    return converted(reshaped(y, x.shape), x.dtype)

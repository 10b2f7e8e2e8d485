"""Making and taking apart the random keys that hold two uint64 words.

In memory such a key is the 16 bytes of a complex128, which NumPy and CuPy can move but must never
compute with. The compiler splits it into its words, as it splits a complex number.
"""

from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, broadcast_shapes
from functrace.primitives.pointwise import bitcast, converted, pointwise


def _joined(xp: Any, first: Any, second: Any, *, dtype: DType) -> Any:
    words = xp.empty((*np.broadcast_shapes(first.shape, second.shape), 2), np.uint64)
    words[..., 0], words[..., 1] = first, second
    return words.reshape(-1).view(np.complex128).reshape(words.shape[:-1])


def _word(xp: Any, key: Any, *, index: int) -> Any:
    return xp.ascontiguousarray(key).reshape(-1).view(np.uint64)[index::2].reshape(key.shape)


join_words = pointwise(
    "join_words",
    frozenset([dtypes.uint64]),
    _joined,
    infer=lambda x, y, *, dtype: ArrayType(broadcast_shapes(x.shape, y.shape), dtype),
)
key_word = pointwise("key_word", dtypes.WIDE_KEYS, _word, result=lambda _: dtypes.uint64)


def words_of(keys: Array) -> tuple[Array, ...]:
    """Typed keys of any width as uint64 arrays of the same shape."""
    if keys.dtype in dtypes.WIDE_KEYS:
        return key_word(keys, index=0), key_word(keys, index=1)
    return (converted(bitcast(keys, dtype=dtypes.storage(keys.dtype)), dtypes.uint64),)


def keys_from(words: tuple[Array, ...], dtype: DType) -> Array:
    """The inverse of `words_of`."""
    if dtype in dtypes.WIDE_KEYS:
        return join_words(*words, dtype=dtype)
    return bitcast(converted(words[0], dtypes.storage(dtype)), dtype=dtype)

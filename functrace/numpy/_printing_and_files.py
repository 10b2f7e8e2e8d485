"""Printing arrays, and NumPy's .npy and .npz files. The print options are NumPy's own."""

from typing import Any

import numpy as np
from numpy import get_printoptions, printoptions, save, savez, set_printoptions

from functrace.core import dtypes
from functrace.core.conversion import ArrayLike
from functrace.numpy._conversion import asarray

__all__ = [
    "array_repr", "array_str", "get_printoptions", "load", "printoptions", "save", "savez",
    "set_printoptions",
]  # fmt: skip

_TWO_RAW_BYTES = np.dtype("V2")  # how the .npy format, which has no bfloat16, records one


def array_repr(
    arr: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """The elements and their type, as NumPy's `repr` shows them."""
    return np.array_repr(np.asarray(arr), max_line_width, precision, suppress_small)


def array_str(
    a: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """The elements, as `str` shows them."""
    return np.array_str(np.asarray(a), max_line_width, precision, suppress_small)


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """As `numpy.load`, but numbers from a .npy file come as an Array, narrowed as by `asarray`."""
    loaded = np.load(file, *args, **kwargs)
    if not isinstance(loaded, np.ndarray):
        return loaded
    loaded = loaded.view(dtypes.bfloat16) if loaded.dtype == _TWO_RAW_BYTES else loaded
    return asarray(loaded) if loaded.dtype.newbyteorder("=") in dtypes.NUMERIC else loaded

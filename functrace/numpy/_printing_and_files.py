"""Printing arrays, and NumPy's .npy and .npz files. The print options are NumPy's own."""

from typing import Any

import numpy as np
from numpy import get_printoptions, printoptions, set_printoptions

from functrace._files import numpy_formats
from functrace._files.streams import File, created, name_of, opened, path_of, unreadable
from functrace.core import dtypes
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.numpy._arguments import require_choice
from functrace.numpy._conversion import asarray

__all__ = [
    "array_repr", "array_str", "get_printoptions", "load", "printoptions", "save", "savez",
    "set_printoptions",
]  # fmt: skip


def array_repr(
    arr: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """The elements and their type, as NumPy's `repr` shows them.

    The options are NumPy's. It reads the values, so it does not work under `jit`.
    """
    return np.array_repr(np.asarray(arr), max_line_width, precision, suppress_small)


def array_str(
    a: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """The elements, as `str` shows them.

    The options are NumPy's. It reads the values, so it does not work under `jit`.
    """
    return np.array_str(np.asarray(a), max_line_width, precision, suppress_small)


def _with_extension(file: File, extension: str) -> File:
    path = path_of(file)
    return file if path is None or path.lower().endswith(extension) else path + extension


def save(file: File, arr: Any, allow_pickle: bool = True) -> None:
    """Write a .npy file, adding that extension to a path. Objects are refused, never pickled."""
    with created(_with_extension(file, ".npy")) as stream:
        numpy_formats.write_npy(stream, arr, "`arr`")


def savez(file: File, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """As `save`, for a .npz file. Positional arrays are named arr_0, arr_1 and so on."""
    positional = {f"arr_{index}": x for index, x in enumerate(args)}
    if taken := positional.keys() & kwds.keys():
        raise ValueError(located(f"The keyword {min(taken)} is the name of a positional array."))
    with created(_with_extension(file, ".npz")) as stream:
        numpy_formats.write_npz(stream, kwds | positional)


def load(file: File, mmap_mode: str | None = None, allow_pickle: bool = False) -> Any:
    """An Array from a .npy file, narrowed as by `asarray`, or NumPy arrays by name from a .npz.

    A file of pickled objects is refused, whatever `allow_pickle` says.
    """
    require_choice(mmap_mode, "mmap_mode", None, "r", "c")  # a change never reaches the file
    from functrace._files.formats import stored_format  # which loads the checkpoints' libraries

    format = stored_format(file)
    if format == "npz":
        return numpy_formats.Archive(file)
    if format != "npy":
        raise unreadable(name_of(file), f"it is a .{format} file", "Use functrace.load.")
    with opened(file) as stream:
        values = numpy_formats.read_npy(stream, name_of(file))
    numpy_formats.warn_if_untyped(values, name_of(file))
    return asarray(values) if values.dtype in dtypes.NUMERIC else values

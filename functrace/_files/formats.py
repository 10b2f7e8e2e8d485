"""`save` and `load`, and the choice of a format."""

import os
from typing import Any

import numpy as np

from functrace._files import checkpoints, numpy_formats, shards
from functrace._files.leaves import ROOT, named_leaves, on_device, restored_like
from functrace._files.streams import File, created, name_of, opened, path_of, unreadable
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.axes import process_count
from functrace.core.errors import located
from functrace.core.sharded_array import ShardedArray

_FORMATS = ("npy", "npz", "safetensors", "sharded")
_PICKLE = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def _checked(format: Any) -> str:
    name = str(format).lower().removeprefix(".")
    if name not in _FORMATS:
        raise ValueError(located(f"`format` must be one of {_FORMATS}, not {format!r}."))
    return name


def stored_format(file: File) -> str:
    """The format that the first bytes of a file show, whatever its name."""
    if (path := path_of(file)) and shards.is_checkpoint(path):
        return "sharded"
    with opened(file) as stream:
        position, start = stream.tell(), stream.read(64)
        stream.seek(position)
    if not isinstance(start, bytes):
        raise TypeError(located("`file` is open as text.", "Open it with the mode 'rb'."))
    if start.startswith(numpy_formats.NPY_MAGIC):
        return "npy"
    if start[8:].lstrip().startswith(b"{"):  # first, as its length can spell an archive's mark
        return "safetensors"
    if start.startswith(numpy_formats.ZIP_MAGIC):
        return "npz"
    if start.startswith(_PICKLE):
        raise unreadable(name_of(file), "it is a pickle", numpy_formats.NEVER_UNPICKLED)
    if start.startswith(b"version ") and b"git-lfs" in start:
        raise unreadable(name_of(file), "it is a Git LFS pointer", "Run `git lfs pull`.")
    reason = f"it starts with {start[:16]!r}" if start else "it is empty"
    raise unreadable(name_of(file), reason, "It is not a whole .npy, .npz or .safetensors file.")


def _require_storable(name: str, leaf: Any, format: str) -> None:
    if not isinstance(leaf, (Array, np.ndarray, np.generic)) and not checkpoints.is_literal(leaf):
        problem = f"The leaf {name!r} of `x` is a {type(leaf).__name__}, which cannot be saved."
        raise TypeError(located(problem, "Leaves may be arrays, Python numbers and strings."))
    numpy_formats.require_unmasked(leaf, f"The leaf {name!r} of `x`")
    if getattr(leaf, "dtype", None) in dtypes.KEYS and format in ("npy", "npz"):
        problem = f"The leaf {name!r} of `x` is a random key, which a .{format} file cannot hold."
        raise TypeError(located(problem, "Save to a .safetensors file."))


def save(file: File, x: Any, format: str | None = None) -> None:
    """Write an array or a pytree to a path or a binary file.

    `format` is "npy" (one array), "npz" or "safetensors". It defaults to the file's extension if
    that is one of them, else to safetensors, which alone holds every leaf exactly: random keys,
    weak types, Python numbers and strings too. A path keeps its old contents if the save fails.

    The format "sharded" is a folder of safetensors files, to which every process of a job writes
    its own shards. It is the default if other processes hold parts of an array. By default, a
    path that has a checkpoint already stays a file or a folder.
    """
    extension, leaves = os.path.splitext(name_of(file))[1][1:].lower(), named_leaves(x)
    default = extension if extension in _FORMATS else "safetensors"
    path = path_of(file)
    if any(type(leaf) is ShardedArray and not leaf.is_at_hand for leaf in leaves.values()):
        if format is None and path and shards.is_file_for_all(path):
            return shards.write_gathered(x, lambda whole: save(path, whole))
        default = "sharded"
    elif path and shards.is_checkpoint(path) and format != "sharded":
        if format is not None or process_count() > 1:  # where the others may not be calling
            problem = f"{path!r} is a sharded checkpoint, which a single file cannot replace."
            remedy = 'Pass the format "sharded", in every process, or use another path.'
            raise IsADirectoryError(located(problem, remedy))
        default = "sharded"
    format = default if format is None else _checked(format)
    for name, leaf in leaves.items():
        _require_storable(name, leaf, format)
    if format == "npy" and not trees.flatten(x)[1].is_leaf():
        problem = f"A .npy file holds one array, but `x` is a {type(x).__name__}."
        raise TypeError(located(problem, "Save a pytree to a .safetensors or .npz file."))
    if format == "sharded":
        if not path:
            raise TypeError(located("A sharded checkpoint is a folder, so `file` must be a path."))
        return shards.write_shards(path, leaves)
    with created(file) as stream:
        if format == "npy":
            numpy_formats.write_npy(stream, x, "`x`")
        elif format == "npz":
            numpy_formats.write_npz(stream, leaves)
        else:
            checkpoints.write_safetensors(stream, leaves)


def _read(file: File, format: str, like: Any) -> dict[str, Any]:
    if format == "sharded":
        return shards.read_shards(name_of(file), {} if like is None else named_leaves(like))
    if format == "safetensors":
        return checkpoints.read_safetensors(file)
    if format == "npz":
        with numpy_formats.Archive(file) as archive:
            return dict(archive)
    with opened(file) as stream:
        return {ROOT: numpy_formats.read_npy(stream, name_of(file))}


def load(file: File, format: str | None = None, *, like: Any = None) -> Any:
    """Read an array from a .npy file, or a dictionary of arrays from a .npz or .safetensors file.

    Arrays keep their stored types, 64-bit ones included. With `like`, a pytree of arrays or of
    `ShapeDtypeStruct`s, the result has its structure, and the file must match it leaf for leaf.
    Each array then gets the sharding of its leaf, whatever mesh it was saved from.
    The contents decide the format; `format` only insists on one. Nothing is ever unpickled.
    """
    found = stored_format(file)
    if format is not None and _checked(format) != found:
        raise unreadable(name_of(file), f"`format` is {format!r}, but it is a .{found} file")
    stored = _read(file, found, like)
    if like is not None:
        leaves = {name: x for name, x in stored.items() if not isinstance(x, bytes)}
        return restored_like(like, leaves, name_of(file))
    for name, x in stored.items():
        numpy_formats.warn_if_untyped(x, f"{name!r} in {name_of(file)}")
    arrays = {name: on_device(x) for name, x in stored.items()}
    return arrays[ROOT] if found == "npy" else arrays

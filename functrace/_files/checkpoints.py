"""The safetensors format, and the record in its metadata that makes a file a checkpoint.

docs/files.md specifies the record. Every later release must read each version there.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import safetensors

from functrace._files.streams import File, name_of, path_of, unreadable
from functrace.core import dtypes, narrow_floats
from functrace.core.array import Array, Constant
from functrace.core.conversion import is_python_scalar
from functrace.core.errors import located
from functrace.core.types import ArrayType, Shape

VERSION = 1
METADATA = "__metadata__"
_RECORD = "functrace"
_CODES = {  # by the name of the type
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{dtype.name: f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in dtypes.INTEGER},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}
# The types that safetensors lacks are stored as pairs of these, along a new last axis.
_PAIRED = {"key": dtypes.uint32, "complex128": dtypes.float64}


def is_literal(leaf: Any) -> bool:
    """Whether this is a Python value that the record holds, and not a tensor."""
    return is_python_scalar(leaf) or isinstance(leaf, str)


def _pairing(x: Any) -> str | None:
    kind = "key" if x.dtype is dtypes.KEY else x.dtype.name
    return kind if kind in _PAIRED else None


def _stored_type(name: str, x: Any) -> tuple[np.dtype, Shape]:
    if kind := _pairing(x):
        return _PAIRED[kind], (*x.shape, 2)
    if (dtype := x.dtype.newbyteorder("=")).name not in _CODES:
        raise TypeError(located(f"{name!r} holds {x.dtype}, which a .safetensors file cannot."))
    return dtype, x.shape


def _stored_bytes(x: Any) -> np.ndarray:
    values = x.host_value("Saving to a file") if isinstance(x, Array) else np.asarray(x)
    if x.dtype is dtypes.KEY:
        values = np.stack([values >> 32, values], -1).astype(np.uint32)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def _record(tensors: Mapping[str, Any], literals: Mapping[str, Any]) -> str:
    plain = lambda value: [value.real, value.imag] if isinstance(value, complex) else value
    return json.dumps(
        {
            "version": VERSION,
            "pairs": {name: kind for name, x in tensors.items() if (kind := _pairing(x))},
            "weak": [name for name, x in tensors.items() if getattr(x, "weak_type", False)],
            "literals": {name: plain(value) for name, value in literals.items()},
        }
    )


def write_safetensors(stream: IO[bytes], leaves: Mapping[str, Any]) -> None:
    """The library's writer needs every tensor in host memory at once. This one needs only one."""
    literals = {name: x for name, x in leaves.items() if is_literal(x)}
    tensors = {name: x for name, x in leaves.items() if name not in literals}
    types = {name: _stored_type(name, x) for name, x in tensors.items()}
    order = sorted(types, key=lambda name: -types[name][0].itemsize)  # so that all are aligned
    header: dict[str, Any] = {METADATA: {_RECORD: _record(tensors, literals)}}
    end = 0
    for name in order:
        dtype, shape = types[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        stream.write(_stored_bytes(tensors[name]).data)


@contextlib.contextmanager
def _on_disk(file: Any) -> Iterator[str]:
    """A path for the library, which cannot read metadata from an open file."""
    if path := path_of(file):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "copy"), "wb") as copy:
            shutil.copyfileobj(file, copy)
        yield path


def _read_tensors(file: File) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The library holds the header to the length of the file before it reads any data."""
    try:
        with _on_disk(file) as path, safetensors.safe_open(path, "np", backend="pread") as source:
            names = source.offset_keys()
            for name in names:
                if (code := source.get_slice(name).get_dtype()) not in _CODES.values():
                    reason = f"{name!r} holds {code}, a type that functrace's arrays do not have"
                    raise unreadable(name_of(file), reason)
                if code == _CODES["bfloat16"]:
                    narrow_floats.register()
            return {name: source.get_tensor(name) for name in names}, source.metadata() or {}
    except safetensors.SafetensorError as error:
        raise unreadable(name_of(file), f"it is truncated or damaged ({error})") from None


def _unpaired(values: np.ndarray, kind: str) -> Constant:
    if values.dtype != _PAIRED[kind] or values.shape[-1:] != (2,):
        raise ValueError(f"{values.dtype}{list(values.shape)} cannot hold the type {kind}")
    if kind == "key":
        words = np.asarray(values[..., 0].astype(np.uint64) << 32 | values[..., 1])
        return Constant(words, ArrayType(words.shape, dtypes.KEY))
    return Constant(values.view(np.complex128)[..., 0], ArrayType(values.shape[:-1], kind))


def _restored(tensors: dict[str, np.ndarray], record: dict[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = dict(tensors)
    for name, kind in record["pairs"].items():
        leaves[name] = _unpaired(tensors[name], kind)
    for name in record["weak"]:
        x = leaves[name]
        data = x.buffer if isinstance(x, Array) else x
        leaves[name] = Constant(data, ArrayType(x.shape, x.dtype, weak_type=True))
    for name, value in record["literals"].items():
        leaves[name] = complex(*value) if isinstance(value, list) else value
    return leaves


def read_safetensors(file: File) -> dict[str, Any]:
    """Each leaf by name: a NumPy array, an Array whose type NumPy lacks, or a Python value."""
    tensors, metadata = _read_tensors(file)
    if _RECORD not in metadata:
        return tensors
    try:
        record = json.loads(metadata[_RECORD])
        if record["version"] == VERSION:
            return _restored(tensors, record)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise unreadable(name_of(file), f"its metadata is damaged ({error!r})") from None
    reason = f"it has format version {record['version']}, and this release reads up to {VERSION}"
    raise unreadable(name_of(file), reason, "Upgrade functrace.")

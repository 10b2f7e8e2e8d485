"""The safetensors format, and the record in its metadata that makes a file a checkpoint.

docs/files.md specifies the record. Every later release must read each version there.
"""

import contextlib
import json
import math
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import IO, Any

import numpy as np
import safetensors

from functrace._files.streams import PIECE, File, can_rewind, name_of, path_of, unreadable
from functrace.core import dtypes, narrow_floats
from functrace.core.array import Array, Constant
from functrace.core.conversion import is_python_scalar
from functrace.core.errors import located
from functrace.core.types import ArrayType, Shape

VERSION = 2
METADATA = "__metadata__"
# Damage to the name of either entry leaves the other to reveal it.
_RECORD, _CHECKSUM = "functrace", "functrace.crc32"
_MAX_HEADER = 100_000_000  # in bytes; the library refuses more
_MAX_DECIMAL = 2048  # in bits; Python may refuse to parse more than 640 digits
_CODES = {  # by the name of the type
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{dtype.name: f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in dtypes.INTEGER},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}
_TYPE_NAMES = {code: name for name, code in _CODES.items()}
_OTHER_KEYS = {dtype.name: dtype for dtype in dtypes.KEYS - {dtypes.KEY}}
# The types that safetensors lacks are stored as pairs of these, along a new last axis.
_PAIRED = {"key": dtypes.uint32, "complex128": dtypes.float64}
_PAIRED |= {name: np.dtype(f"u{dtype.itemsize // 2}") for name, dtype in _OTHER_KEYS.items()}
# Those of one byte are stored as U8.
_AS_BYTES = {*narrow_floats.FLOAT_NAMES, *narrow_floats.INTEGER_NAMES} - {*_CODES}


def is_literal(leaf: Any) -> bool:
    """Whether this is a Python value that the record holds, and not a tensor."""
    return is_python_scalar(leaf) or isinstance(leaf, str)


def _pairing(x: Any) -> str | None:
    kind = "key" if x.dtype is dtypes.KEY else x.dtype.name
    return kind if kind in _PAIRED else None


def _stored_type(name: str, x: Any) -> tuple[np.dtype, Shape]:
    if kind := _pairing(x):
        return _PAIRED[kind], (*x.shape, 2)
    if x.dtype.name in _AS_BYTES:
        return dtypes.uint8, x.shape
    if (dtype := x.dtype.newbyteorder("=")).name not in _CODES:
        raise TypeError(located(f"{name!r} holds {x.dtype}, which a .safetensors file cannot."))
    return dtype, x.shape


def _stored_bytes(x: Any) -> np.ndarray:
    values = x.host_value("Saving to a file") if isinstance(x, Array) else np.asarray(x)
    if x.dtype is dtypes.KEY:
        values = np.stack([values >> 32, values], -1).astype(np.uint32)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def _written(x: Any, write: Callable[[bytes], Any]) -> str:
    """Pass a tensor's bytes to `write`, and return their checksum."""
    data, checksum = _stored_bytes(x), 0
    for start in range(0, len(data), PIECE):
        write(piece := data[start : start + PIECE].tobytes())  # a copy cannot change meanwhile
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"


def _header_checksum(record: str, types: Mapping[str, tuple[str, Shape]]) -> str:
    """It leaves out order and spacing, so another tool may write the same contents again."""
    return f"{zlib.crc32(json.dumps([record, sorted(types.items())]).encode()):08x}"


def _encoded(name: str, value: Any) -> Any:
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, int) and value.bit_length() > _MAX_DECIMAL:
        return {"hex": hex(value)}
    if isinstance(value, str) and json.loads(json.dumps(value)) != value:
        problem = f"{name!r} holds a pair of surrogates, which JSON would join into one character."
        raise ValueError(located(problem))
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return int(value["hex"], 16)
    return complex(*value) if isinstance(value, list) else value


def _header(record: str, types: Mapping[str, tuple[np.dtype, Shape]]) -> bytes:
    codes = {name: (_CODES[dtype.name], shape) for name, (dtype, shape) in types.items()}
    metadata = {_RECORD: record, _CHECKSUM: _header_checksum(record, codes)}
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, (dtype, shape) in types.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[name][0], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        problem = (
            f"The names, strings and Python numbers take {len(text):,} bytes, "
            f"and a .safetensors file has room for {_MAX_HEADER:,}."
        )
        raise ValueError(located(problem, "Save long text as an array of its bytes."))
    return len(text).to_bytes(8, "little") + text


def write_safetensors(stream: IO[bytes], leaves: Mapping[str, Any]) -> None:
    """The library's writer needs every tensor in host memory at once. This one needs only one."""
    tensors = {name: x for name, x in leaves.items() if not is_literal(x)}
    types = {name: _stored_type(name, x) for name, x in tensors.items()}
    types = dict(sorted(types.items(), key=lambda item: -item[1][0].itemsize))  # all are aligned
    record = {
        "version": VERSION,
        "pairs": {name: kind for name, x in tensors.items() if (kind := _pairing(x))},
        "bytes": {name: x.dtype.name for name, x in tensors.items() if x.dtype.name in _AS_BYTES},
        "weak": [name for name, x in tensors.items() if getattr(x, "weak_type", False)],
        "literals": {name: _encoded(name, x) for name, x in leaves.items() if is_literal(x)},
    }
    header = lambda checksums: _header(json.dumps(record | {"crc32": checksums}), types)
    write_all = lambda write: {name: _written(tensors[name], write) for name in types}
    if can_rewind(stream):  # which spares a pass over the data
        start = stream.tell()
        stream.write(header(dict.fromkeys(types, "0" * 8)))
        checksums, end = write_all(stream.write), stream.tell()
        stream.seek(start)
        stream.write(header(checksums))
        stream.seek(end)
    else:
        stream.write(header(checksums := write_all(len)))
        if write_all(stream.write) != checksums:
            raise ValueError(located("An array changed while it was being saved."))


@contextlib.contextmanager
def _on_disk(file: Any) -> Iterator[tuple[Any, str]]:
    """An open file, and a path to it for the library, which cannot read metadata without one."""
    with contextlib.ExitStack() as stack:
        if not (path := path_of(file)):
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
            with open(path, "wb") as copy:
                shutil.copyfileobj(file, copy)
        stream = stack.enter_context(open(path, "rb"))
        same = f"/dev/fd/{stream.fileno()}"  # even if a save replaces the path meanwhile
        # Only on Linux does that name open the file afresh, with a position of its own.
        yield stream, same if sys.platform == "linux" and os.path.exists(same) else path


def _read_header(path: str, name: str) -> tuple[dict[str, tuple[str, Shape]], dict[str, str]]:
    """The library checks that the tensors, in this order, fill the rest of the file exactly."""
    try:
        with safetensors.safe_open(path, "np", backend="pread") as source:
            slices = {key: source.get_slice(key) for key in source.offset_keys()}
            types = {key: (x.get_dtype(), tuple(x.get_shape())) for key, x in slices.items()}
            return types, source.metadata() or {}
    except safetensors.SafetensorError as error:
        raise unreadable(name, f"it is truncated or damaged ({error})") from None


def _read_tensors(file: File, only: Container[str] | None) -> tuple[dict[str, Any], Any, Any]:
    """The library cannot give 8-bit floats to NumPy, so we read the data. The types are of all."""
    tensors = {}
    with _on_disk(file) as (stream, path):
        types, metadata = _read_header(path, name_of(file))
        stream.seek(0)
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        for name, (code, shape) in types.items():
            if code not in _TYPE_NAMES:
                reason = f"{name!r} holds {code}, a type that functrace cannot unpack"
                raise unreadable(name_of(file), reason)
            dtype = narrow_floats.numpy_dtype(_TYPE_NAMES[code])
            if only is not None and name not in only:
                stream.seek(math.prod(shape) * dtype.itemsize, os.SEEK_CUR)
                continue
            tensors[name] = values = np.empty(shape, dtype)
            if stream.readinto(values.reshape(-1).view(np.uint8)) < values.nbytes:
                raise unreadable(name_of(file), "it is truncated")
    return tensors, types, metadata


def _unpaired(values: np.ndarray, kind: str) -> Constant:
    if values.dtype != _PAIRED[kind] or values.shape[-1:] != (2,):
        raise ValueError(f"{values.dtype}{list(values.shape)} cannot hold the type {kind}")
    if kind == "key":
        words = np.asarray(values[..., 0].astype(np.uint64) << 32 | values[..., 1])
        return Constant(words, ArrayType(words.shape, dtypes.KEY))
    type = ArrayType(values.shape[:-1], _OTHER_KEYS.get(kind, kind))
    return Constant(values.view(dtypes.storage(type.dtype))[..., 0], type)


def _restored(tensors: dict[str, np.ndarray], record: dict[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = dict(tensors)
    for name, kind in record["pairs"].items():
        leaves[name] = _unpaired(tensors[name], kind)
    for name, kind in record.get("bytes", {}).items():
        if kind not in _AS_BYTES or tensors[name].dtype != dtypes.uint8:
            raise ValueError(f"{tensors[name].dtype} cannot hold the type {kind}")
        leaves[name] = tensors[name].view(narrow_floats.numpy_dtype(kind))
    for name in record["weak"]:
        x = leaves[name]
        data = x.buffer if isinstance(x, Array) else x
        leaves[name] = Constant(data, ArrayType(x.shape, x.dtype, weak_type=True))
    for name, value in record["literals"].items():
        leaves[name] = _decoded(value)
    return leaves


def _cut_down(record: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    kept = lambda part: {name: x for name, x in record.get(part, {}).items() if name in names}
    weak = [name for name in record["weak"] if name in names]
    return {part: kept(part) for part in ("pairs", "bytes", "literals")} | {"weak": weak}


def _damaged_part(
    tensors: Mapping[str, np.ndarray],
    types: Any,
    metadata: Mapping[str, str],
    record: Mapping[str, Any],
) -> str | None:
    if record["version"] == 1 and _CHECKSUM not in metadata:
        return None
    if metadata[_CHECKSUM] != _header_checksum(metadata[_RECORD], types):
        return "its header"
    sums = record["crc32"]
    differs = lambda name: f"{zlib.crc32(_stored_bytes(tensors[name]).data):08x}" != sums[name]
    return next(map(repr, filter(differs, tensors)), None)


def read_safetensors(file: File, only: Container[str] | None = None) -> dict[str, Any]:
    """Each leaf by name: a NumPy array, an Array whose type NumPy lacks, or a Python value."""
    tensors, types, metadata = _read_tensors(file, only)
    if _RECORD not in metadata and _CHECKSUM not in metadata:
        return tensors
    try:
        record = json.loads(metadata[_RECORD])
        if record["version"] > VERSION:
            reason = f"it has format version {record['version']}, and this release reads up to"
            reason, advice = f"{reason} {VERSION}", "Upgrade functrace."
        elif part := _damaged_part(tensors, types, metadata, record):
            reason = f"it is damaged, as {part} fails its checksum"
            advice = "A tool that changes a checkpoint on purpose must leave out its metadata."
        else:
            return _restored(tensors, record if only is None else _cut_down(record, only))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise unreadable(name_of(file), f"its metadata is damaged ({error!r})") from None
    raise unreadable(name_of(file), reason, advice)

"""NumPy's .npy and .npz formats.

NumPy parses the headers. It would allocate whatever size a header claims, so we read the data.
"""

import contextlib
import errno
import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from functrace._files.streams import (
    PIECE,
    File,
    bytes_left,
    can_rewind,
    name_of,
    opened,
    path_of,
    unreadable,
)
from functrace.core import dtypes, narrow_floats
from functrace.core.errors import located, warn

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
NEVER_UNPICKLED = "functrace never unpickles, since that can run any code."
RAW_BYTE = np.dtype("V1")
_TWO_RAW_BYTES = np.dtype("V2")  # how NumPy and MLX record bfloat16, which the format lacks
_MAX_HEADER = 1 << 20
_MAX_NAME = 0xFFFF  # in bytes, of an archive's member
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError, UnicodeError)


def _header_text(stream: IO[bytes]) -> bytes:
    """The header in ASCII. Its other characters lie in string literals, which can escape them."""
    version = npy.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"unknown version {version}")
    length = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if length > _MAX_HEADER or len(text := stream.read(length)) < length:
        raise ValueError(f"it claims to be {length} bytes long")
    decoded = text.decode("utf-8" if version == (3, 0) else "latin-1")
    # NumPy writes this code, but cannot read it.
    decoded = decoded.replace("'descr': '<f1'", "'descr': 'float8_e5m2'")
    if "float" in decoded or "int" in decoded:
        narrow_floats.register()
    return decoded.encode("ascii", "backslashreplace")


def warn_if_untyped(values: Any, name: str) -> None:
    """NumPy records most of ml_dtypes' types alike, as one raw byte."""
    if isinstance(values, np.ndarray) and values.dtype == RAW_BYTE:
        problem = f"{name} holds raw bytes: it does not say which 8-bit type they have."
        warn(UserWarning, problem, "Name the type with .view(...), or with load's `like`.")


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        text = _header_text(stream)
        header = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran_order, dtype = npy.read_array_header_2_0(header, max_header_size=len(text))
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise unreadable(name, f"its header is damaged ({error})") from None
    if dtype.hasobject:
        raise unreadable(name, "it holds pickled Python objects", NEVER_UNPICKLED)
    if any(length < 0 for length in shape):
        raise unreadable(name, f"its header gives the impossible shape {shape}")
    return shape, fortran_order, dtype


def read_npy(stream: IO[bytes], name: str, length: int | None = None) -> np.ndarray:
    """The next array in a stream, in native byte order. `length` is the stream's, if known."""
    shape, fortran_order, dtype = _read_header(stream, name)
    needed = math.prod(shape) * dtype.itemsize
    left = bytes_left(stream) if length is None else length - stream.tell()
    # An archive's directory can lie about the length too, so memory grows only as data arrives.
    data = bytearray()
    while len(data) < needed <= left and (piece := stream.read(min(needed - len(data), PIECE))):
        data += piece
    if len(data) < needed:
        found = left if left < needed else len(data)
        reason = f"its header promises {needed} bytes of data, but {found} follow"
        raise unreadable(name, reason, "The file is truncated or damaged.")
    dtype = dtypes.bfloat16 if dtype == _TWO_RAW_BYTES else dtype
    values = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
    return values if dtype.isnative else values.astype(dtype.newbyteorder("="))


@contextlib.contextmanager
def _unzipping(name: str, reason: str) -> Iterator[None]:
    """Tell a damaged archive from a failure of the system, which stays an OSError."""
    try:
        yield
    except (*_ZIP_ERRORS, OSError) as error:
        # A false offset makes a seek invalid, and a decompressor's complaint has no number.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise unreadable(name, f"{reason} ({error})") from None


def _lacks_members(file: File, found: int) -> bool:
    """zipfile ignores the count that ends an archive, so a false length can hide entries."""
    with opened(file) as stream:
        stream.seek(-22, os.SEEK_END)
        end = stream.read(22)
    return end.startswith(ZIP_MAGIC[1]) and found < int.from_bytes(end[10:12], "little") < 0xFFFF


class Archive(Mapping[str, Any]):
    """The members of a .npz file by name, read on demand: arrays, and any others as bytes."""

    def __init__(self, file: File) -> None:
        self._name = name_of(file)
        with _unzipping(self._name, "it is truncated or damaged"):
            self._zip = zipfile.ZipFile(path_of(file) or file)  # type: ignore[arg-type]
        members = self._zip.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            self.close()
            remedy = "Write it from PyTorch with safetensors.torch.save_file(...)."
            raise unreadable(self._name, "it is a pickle from torch.save", NEVER_UNPICKLED, remedy)
        if _lacks_members(file, len(members)):
            self.close()
            raise unreadable(self._name, "the archive's directory is damaged")
        self._members = {
            member.filename.removesuffix(".npy"): member
            for member in members
            if not member.is_dir()
        }
        self.files = list(self._members)

    def __getitem__(self, key: str) -> Any:
        member = self._members[key if key in self._members else key.removesuffix(".npy")]
        name = f"{key!r} in {self._name}"
        if member.header_offset < 0:
            raise unreadable(name, "the archive's directory is damaged")
        with _unzipping(name, "it is damaged"), self._zip.open(member) as stream:
            is_array = stream.read(len(NPY_MAGIC)) == NPY_MAGIC or member.filename.endswith(".npy")
            stream.seek(0)
            value = read_npy(stream, name, member.file_size) if is_array else stream.read()
            while stream.read(PIECE):  # zipfile tests the checksum only at the end
                pass
            return value

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def close(self) -> None:
        self._zip.close()

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def _reads_back(dtype: np.dtype) -> bool:
    """Whether the header that NumPy writes for this type stands for it."""
    npy.write_array(probe := io.BytesIO(), np.empty(0, dtype), allow_pickle=False)
    probe.seek(0)
    try:
        return _read_header(probe, "")[2] == dtype
    except ValueError:
        return False


def write_npy(stream: IO[bytes], x: Any, name: str) -> None:
    require_unmasked(x, name)
    values = np.asarray(x)
    dtype, writer = values.dtype, _Writer(stream)
    if dtype.hasobject:
        problem = f"{name} is not an array of numbers, and functrace never pickles."
        raise TypeError(located(problem, "Save a pytree with functrace.save to .safetensors."))
    if isinstance(x, str) and values.item() != x:
        problem = f"{name} ends in a NUL character, which NumPy's strings drop."
        raise ValueError(located(problem, "Save to a .safetensors file."))
    if dtype.type.__module__ == "ml_dtypes" and not narrow_floats.is_bfloat16(dtype):
        # NumPy would record raw bytes. It can read this name, once ml_dtypes is imported.
        header = {"descr": dtype.name, "fortran_order": False, "shape": values.shape}
        npy.write_array_header_1_0(writer, header)
        stream.write(values.tobytes())
    elif dtype.names is None or _reads_back(dtype):
        npy.write_array(writer, values, allow_pickle=False)
    else:
        problem = f"{name} holds records that a .npy header cannot describe."
        raise TypeError(located(problem, "Save each field as an array."))


def require_unmasked(x: Any, name: str) -> None:
    if isinstance(x, np.ndarray) and hasattr(type(x), "mask") and np.ma.is_masked(x):
        problem = f"{name} is a masked array, and the file would lose its mask."
        raise TypeError(located(problem, "Save its .data and its .mask as two arrays."))


class _Writer:
    """A stream that cannot seek. NumPy's direct writes to a file lose the reason for a failure."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.write, self.flush = stream.write, getattr(stream, "flush", lambda: None)


def write_npz(stream: IO[bytes], arrays: Mapping[str, Any]) -> None:
    for name in arrays:
        stored = zipfile.ZipInfo(f"{name}.npy").filename
        if stored != f"{name}.npy" or len(stored.encode()) > _MAX_NAME:
            problem = f"{name[:80]!r} cannot be the name of an array in a .npz file."
            raise ValueError(located(problem, "Rename it, or save to a .safetensors file."))
    target: Any = stream if can_rewind(stream) else _Writer(stream)
    with zipfile.ZipFile(target, "w") as archive:
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, x, repr(name))

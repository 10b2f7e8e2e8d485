"""NumPy's .npy and .npz formats.

NumPy parses the headers. It would allocate whatever size a header claims, so we read the data.
"""

import contextlib
import errno
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from functrace._files.streams import File, bytes_left, name_of, path_of, unreadable
from functrace.core import dtypes
from functrace.core.errors import located

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
NEVER_UNPICKLED = "functrace never unpickles, since that can run any code."
_TWO_RAW_BYTES = np.dtype("V2")  # how NumPy and MLX record bfloat16, which the format lacks
_PIECE = 1 << 22
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError, UnicodeError)


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        version = npy.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown version {version}")
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(_HeaderStream(stream))  # type: ignore[arg-type]
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise unreadable(name, f"its header is damaged ({error})") from None
    if dtype.hasobject:
        raise unreadable(name, "it holds pickled Python objects", NEVER_UNPICKLED)
    if any(length < 0 for length in shape):
        raise unreadable(name, f"its header gives the impossible shape {shape}")
    return shape, fortran_order, dtype


class _HeaderStream:
    """Refuses the huge read that a false header length asks for."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream

    def read(self, count: int) -> bytes:
        if count > _PIECE:
            raise ValueError(f"it claims to be {count} bytes long")
        return self.stream.read(count)


def read_npy(stream: IO[bytes], name: str, length: int | None = None) -> np.ndarray:
    """The next array in a stream, in native byte order. `length` is the stream's, if known."""
    shape, fortran_order, dtype = _read_header(stream, name)
    needed = math.prod(shape) * dtype.itemsize
    left = bytes_left(stream) if length is None else length - stream.tell()
    # An archive's directory can lie about the length too, so memory grows only as data arrives.
    data = bytearray()
    while len(data) < needed <= left and (piece := stream.read(min(needed - len(data), _PIECE))):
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


class Archive(Mapping[str, np.ndarray]):
    """The arrays of a .npz file by name. Each is read when it is asked for."""

    def __init__(self, file: File) -> None:
        self._name = name_of(file)
        with _unzipping(self._name, "it is truncated or damaged"):
            self._zip = zipfile.ZipFile(path_of(file) or file)  # type: ignore[arg-type]
        members = self._zip.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            self.close()
            remedy = "Write it from PyTorch with safetensors.torch.save_file(...)."
            raise unreadable(self._name, "it is a pickle from torch.save", NEVER_UNPICKLED, remedy)
        self._members = {
            member.filename.removesuffix(".npy"): member
            for member in members
            if not member.is_dir()
        }
        self.files = list(self._members)

    def __getitem__(self, key: str) -> np.ndarray:
        member = self._members[key if key in self._members else key.removesuffix(".npy")]
        name = f"{key!r} in {self._name}"
        if member.header_offset < 0:
            raise unreadable(name, "the archive's directory is damaged")
        with _unzipping(name, "it is damaged"), self._zip.open(member) as stream:
            return read_npy(stream, name, member.file_size)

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


def write_npy(stream: IO[bytes], x: Any, name: str) -> None:
    values = np.asarray(x)
    if values.dtype.hasobject:
        problem = f"{name} is not an array of numbers, and functrace never pickles."
        raise TypeError(located(problem, "Save a pytree with functrace.save to .safetensors."))
    npy.write_array(_Writer(stream), values, allow_pickle=False)


class _Writer:
    """Hides a real file from NumPy, whose direct writes lose the reason for a failure."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.write = stream.write


def write_npz(stream: IO[bytes], arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, x, repr(name))

"""Opening files to read, and replacing them in one step."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import IO, Any

from functrace.core.errors import located

File = str | bytes | os.PathLike[Any] | IO[bytes]
PIECE = 1 << 22  # the bytes to read or write at once


def path_of(file: File) -> str | None:
    """The path, or None if `file` is an open file."""
    if isinstance(file, (str, bytes, os.PathLike)):
        return os.fsdecode(file)
    if not hasattr(file, "read") and not hasattr(file, "write"):
        problem = f"`file` must be a path or a binary file, not {type(file).__name__}."
        raise TypeError(located(problem, "The file comes first: save(file, x)."))
    return None


def name_of(file: File) -> str:
    return path_of(file) or str(getattr(file, "name", "the file"))


def unreadable(name: str, reason: str, *advice: str) -> ValueError:
    return ValueError(located(f"Cannot load {name}: {reason}.", *advice))


def opened(file: Any) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A stream to read. A file that the caller opened stays open."""
    return contextlib.nullcontext(file) if path_of(file) is None else open(file, "rb")


def bytes_left(stream: IO[bytes]) -> int:
    start = stream.tell()
    end = stream.seek(0, os.SEEK_END)
    stream.seek(start)
    return end - start


def can_rewind(stream: IO[bytes]) -> bool:
    """Whether a writer can go back over its work. A gzip stream claims so, but cannot."""
    is_plain = isinstance(getattr(stream, "raw", stream), (io.FileIO, io.BytesIO))
    return is_plain and stream.seekable() and "a" not in getattr(stream, "mode", "")


def _require_writable(path: str) -> None:
    """A rename asks only the folder's permission, so ask the file's as `open` would."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))


def _copy_access(old: str, new: str) -> None:
    """The owner, group, mode and access list, as far as the system has them and allows it."""
    with contextlib.suppress(OSError):
        status = os.stat(old)
        for owner in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError, AttributeError):
                os.chown(new, *owner)
        os.chmod(new, stat.S_IMODE(status.st_mode))
        if hasattr(os, "setxattr"):
            os.setxattr(new, name := "system.posix_acl_access", os.getxattr(old, name))


def _sync_folder(folder: str) -> None:
    """Make a rename survive a power cut, where the system lets a folder be synchronised."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        _require_writable(path)
        with open(partial, "xb") as stream:
            _copy_access(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    _sync_folder(folder)


def created(file: Any) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A stream to write. A path keeps its old contents until all the new ones are on the disk."""
    path = path_of(file)
    if path is None:
        return contextlib.nullcontext(file)
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is not replaced
        return open(path, "wb")
    return _replacing(os.path.realpath(path))

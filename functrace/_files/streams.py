"""Opening files to read, and replacing them in one step."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import IO, Any

from functrace.core.errors import located

File = str | bytes | os.PathLike[Any] | IO[bytes]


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
        with open(partial, "xb") as stream:
            with contextlib.suppress(OSError):  # no old file, or a disk that has no permissions
                shutil.copymode(path, partial)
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

"""Compiled code on disk, named by a hash of everything that it was made from.

An entry is the SHA-256 of its name and contents, then the contents. It appears atomically, and
one that fails its checksum is built again. A cache that cannot be written only costs time.
"""

import contextlib
import hashlib
import os
import random
import tempfile
from collections.abc import Callable

from functrace.core.settings import config

SIZE_LIMIT = 1 << 30
_CHECKSUM_SIZE = 32


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _private_folder() -> str | None:
    """The folder for entries, unless someone else could put code in it."""
    if config.cache_dir is None or not config.enable_compilation_cache:
        return None
    folder = os.path.join(config.cache_dir, "code")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    status = os.stat(folder)
    shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if shared else folder


def _read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if folder := _private_folder():
            with open(path := os.path.join(folder, name), "rb") as file:
                checksum, contents = file.read(_CHECKSUM_SIZE), file.read()
            if checksum == _checksum(name, contents):
                with contextlib.suppress(OSError):
                    os.utime(path)  # eviction goes by last use
                return contents
    return None


def _write(name: str, contents: bytes) -> None:
    with contextlib.suppress(OSError):
        if folder := _private_folder():
            descriptor, partial = tempfile.mkstemp(dir=folder, prefix="partial-")
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(name, contents) + contents)
                os.replace(partial, os.path.join(folder, name))
            except OSError:
                os.unlink(partial)
                raise
            # Listing the folder is slow, so do it about once for each twentieth of the limit.
            if random.SystemRandom().random() * SIZE_LIMIT < 20 * len(contents):
                _evict(folder)


def _evict(folder: str) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > SIZE_LIMIT * 3 // 4:
            os.unlink(path)


def cached(key: list[str], build: Callable[[], bytes]) -> bytes:
    """`build()`, or its earlier result. `key` must name the compiler and the processor."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()
    contents = _read(name)
    if contents is None:
        contents = build()
        _write(name, contents)
    return contents

"""Copies between the host and the GPU, queued on the default stream.

The GPU reads pinned host memory several times as fast as the ordinary kind, and without holding up
the host. So data travels in pieces through a pool of staging buffers, which several threads fill or
empty. A scalar needs no buffer: its value is part of the queued command.
"""

import collections
import concurrent.futures
import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrace.core.settings import config

_MIN_BUFFER = 1 << 12
_PIECE_BYTES = 1 << 22
_MAX_THREADS = 8
# Of one size: at most this many bytes in this many buffers. Then a copy waits for an earlier one.
_MAX_BYTES, _MAX_BUFFERS = 1 << 28, 256
_WORD = 8
# Up to these sizes, the driver is quicker by itself.
_MAX_DIRECT_UPLOAD, _MAX_DIRECT_DOWNLOAD = 1 << 14, 1 << 18


class _Pinned(NamedTuple):
    address: int
    size: int
    event: int  # recorded after the buffer's latest use

    def view_like(self, array: Any) -> np.ndarray:
        memory = (ctypes.c_char * self.size).from_address(self.address)
        return np.ndarray(array.shape, array.dtype, memoryview(memory))


class Transfers:
    """`runtime` is CuPy's binding of the CUDA runtime, and `driver` is the driver's library.

    `enter` makes the GPU's context current in a new thread.
    """

    def __init__(self, runtime: Any, driver: Any, enter: Callable[[], None] | None = None) -> None:
        self._runtime, self._write_word = runtime, driver.cuStreamWriteValue64_v2
        self._write_word.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint
        self._to_device, self._to_host = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
        self._lock = threading.RLock()
        # By size, oldest first, which is the order in which the GPU finishes with them.
        self._buffers: dict[int, collections.deque[_Pinned]] = {}
        self._bytes = self._allocations = self._uses = 0
        threads = min(config.num_threads, _MAX_THREADS)
        self._threads = concurrent.futures.ThreadPoolExecutor(threads, "functrace-copy", enter)

    def upload(self, address: int, values: np.ndarray) -> None:
        """Queue a copy of `values` to `address`, which has room for a whole number of 8-byte words.
        They may be changed as soon as this returns."""
        size = values.nbytes
        if size <= _WORD:
            word = int.from_bytes(values.tobytes(), "little")
            # The driver declines on some GPUs, and on a thread that has yet to use the GPU.
            if self._write_word(None, address, word, 0) == 0:
                return
        if size <= _MAX_DIRECT_UPLOAD:
            # The driver reads ordinary memory before it returns. The caller's might be pinned.
            values = values.copy()
            self._runtime.memcpyAsync(address, values.ctypes.data, size, self._to_device, 0)
        else:
            values = np.ascontiguousarray(values)
            self._in_pieces(self._upload_piece, address, values.ctypes.data, size)

    def download(self, host: int, address: int, size: int) -> None:
        """Wait for the queued work, and copy `size` bytes from `address` to `host`."""
        if size > _MAX_DIRECT_DOWNLOAD:
            self._in_pieces(self._download_piece, host, address, size)
        elif size:
            self._runtime.memcpy(host, address, size, self._to_host)

    def through_host(
        self, source: Any, target: Any, work: Callable[[np.ndarray, np.ndarray], None]
    ) -> None:
        """Fill one row-major CuPy array from another, by `work` on pinned staging buffers."""
        given, made = self._take(source.nbytes), self._take(target.nbytes)
        try:
            self._runtime.memcpy(given.address, source.data.ptr, source.nbytes, self._to_host)
            work(given.view_like(source), made.view_like(target))
            self._queue_upload(target.data.ptr, made, target.nbytes)
        finally:
            self._buffers[given.size].appendleft(given)
            self._buffers[made.size].append(made)

    def _in_pieces(
        self, copy: Callable[[int, int, int], None], target: int, source: int, size: int
    ) -> None:
        if size <= _PIECE_BYTES:
            return copy(target, source, size)
        pieces = []
        try:
            for start in range(0, size, _PIECE_BYTES):
                where = target + start, source + start, min(_PIECE_BYTES, size - start)
                try:
                    pieces.append(self._threads.submit(copy, *where))
                except RuntimeError:  # Python is exiting, as when a last checkpoint is written
                    copy(*where)
            for piece in pieces:
                piece.result()
        finally:  # even after Ctrl-C, no thread may outlive the memory that it copies
            concurrent.futures.wait([piece for piece in pieces if not piece.cancel()])

    def _queue_upload(self, address: int, buffer: _Pinned, size: int) -> None:
        self._runtime.memcpyAsync(address, buffer.address, size, self._to_device, 0)
        self._runtime.eventRecord(buffer.event, 0)

    def _upload_piece(self, address: int, host: int, size: int) -> None:
        buffer = self._take(size)
        try:
            ctypes.memmove(buffer.address, host, size)
            self._queue_upload(address, buffer, size)
        finally:
            self._buffers[buffer.size].append(buffer)

    def _download_piece(self, host: int, address: int, size: int) -> None:
        buffer = self._take(size)
        try:
            self._runtime.memcpy(buffer.address, address, size, self._to_host)
            ctypes.memmove(host, buffer.address, size)
        finally:
            self._buffers[buffer.size].appendleft(buffer)

    def _take(self, size: int) -> _Pinned:
        """A buffer that neither the GPU nor another thread is using."""
        size, runtime = max(1 << (size - 1).bit_length(), _MIN_BUFFER), self._runtime
        with self._lock:
            self._uses += 1
            waiting = self._buffers.setdefault(size, collections.deque())
            is_full = len(waiting) >= min(_MAX_BYTES // size, _MAX_BUFFERS)
            if not waiting or not is_full and runtime.eventQuery(waiting[0].event):
                address = runtime.hostAlloc(size, 0)
                self._bytes, self._allocations = self._bytes + size, self._allocations + 1
                return _Pinned(
                    address, size, runtime.eventCreateWithFlags(runtime.eventDisableTiming)
                )
            buffer = waiting.popleft()
        runtime.eventSynchronize(buffer.event)
        return buffer

    def release(self) -> None:
        """Free the pinned buffers, once the GPU has finished with them."""
        with self._lock:
            for waiting in self._buffers.values():
                while waiting:
                    buffer = waiting.pop()
                    self._runtime.eventSynchronize(buffer.event)
                    self._runtime.eventDestroy(buffer.event)
                    self._runtime.freeHost(buffer.address)
                    self._bytes -= buffer.size

    def statistics(self) -> dict[str, int]:
        return {
            "pinned_bytes": self._bytes,
            "pinned_allocations": self._allocations,
            "pinned_uses": self._uses,
        }

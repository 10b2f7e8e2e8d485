"""Copies between the host and the device, through a pool of staging buffers."""

import collections
import functools

import numpy as np
from wgpu import BufferUsage, MapMode

from functrace.core.errors import DeviceError, located
from functrace.core.types import ceil_div
from functrace.kernels.backends.wgpu.capabilities import Shader
from functrace.kernels.backends.wgpu.memory import Memory
from functrace.kernels.backends.wgpu.native import NULL, ffi, lib
from functrace.kernels.backends.wgpu.pipelines import pipeline_for
from functrace.kernels.backends.wgpu.queue import LOCK, ON_MAPPED, Notice, queue

_IMMEDIATE_BYTES = 16  # so few travel inside a command
_LEAST, _PIECE = 1 << 12, 1 << 23  # the sizes of staging buffers are the powers of two between
_DEPTH = 3  # pieces on their way at once, so that the host copies one while the device does another
_WRITE_IMMEDIATE = Shader(
    """var<immediate> value: vec4u;
@group(0) @binding(0) var<storage, read_write> place: vec4u;
@compute @workgroup_size(1) fn main() { place = value; }
""",
    "w",
    _IMMEDIATE_BYTES,
)
_USAGES = {
    MapMode.WRITE: BufferUsage.MAP_WRITE | BufferUsage.COPY_SRC,
    MapMode.READ: BufferUsage.MAP_READ | BufferUsage.COPY_DST,
}


def _in_words(size: int) -> int:
    return ceil_div(size, 4) * 4


class _Staging:
    """A buffer that the host can map, to write or to read."""

    def __init__(self, mode: int, size: int) -> None:
        self.mode, self.size, self._queue = mode, size, queue()
        self.buffer = self._queue.connection.made("Buffer", {"usage": _USAGES[mode], "size": size})
        self._submission, self._notice = 0, Notice()

    def request(self, submission: int) -> None:
        """Have it mapped once that submission, the last to use it, has finished."""
        self._submission, self._notice = submission, Notice()
        lib.wgpuBufferMapAsync(
            self.buffer, self.mode, 0, self.size, self._notice.request(ON_MAPPED)
        )

    def contents(self) -> np.ndarray:
        """Waits until it is mapped."""
        if self._notice.status is None:
            self._queue.wait_for(self._submission)
            self._queue.wait_until(self._notice)
        self._queue.connection.check()
        if self._notice.status != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError(located("The GPU's driver could not map a buffer for a transfer."))
        size = ffi.cast("void*", self.size)
        address = self._queue.connection.guarded(lib.wgpuBufferGetMappedRange, self.buffer, 0, size)
        return np.frombuffer(ffi.buffer(ffi.cast("char*", address), self.size), np.uint8)


class Transfers:
    def __init__(self) -> None:
        self._queue = queue()
        self._idle: dict[tuple[int, int], collections.deque[_Staging]] = {}
        self._allocations = self._uses = 0
        self._pipeline = pipeline_for(_WRITE_IMMEDIATE)
        self._group_for = functools.lru_cache(256)(
            lambda memory: self._pipeline.bind_group([(memory.pages[0], 0)])
        )

    def _take(self, mode: int, length: int) -> _Staging:
        """The buffer that has been idle longest. One that is to be written may still be in use."""
        size = max(1 << (length - 1).bit_length(), _LEAST)
        with LOCK:
            idle = self._idle.setdefault((mode, size), collections.deque())
            self._uses += 1
            if len(idle) >= (_DEPTH if mode == MapMode.WRITE else 1):
                return idle.popleft()
            self._allocations += 1
            staging = _Staging(mode, size)
            if mode == MapMode.WRITE:
                staging.request(0)
            return staging

    def _give_back(self, staging: _Staging) -> None:
        self._idle.setdefault((staging.mode, staging.size), collections.deque()).append(staging)

    def write_immediate(self, memory: Memory, data: bytes) -> None:
        """It is submitted with whatever comes next."""
        with LOCK:
            self._queue.connection.check()
            group, work = self._group_for(memory), self._queue.compute_pass()
            lib.wgpuComputePassEncoderSetPipeline(work, self._pipeline.handle)
            lib.wgpuComputePassEncoderSetBindGroup(work, 0, group, 0, NULL)
            padded = data.ljust(_IMMEDIATE_BYTES, b"\0")
            lib.wgpuComputePassEncoderSetImmediates(work, 0, padded, _IMMEDIATE_BYTES)
            lib.wgpuComputePassEncoderDispatchWorkgroups(work, 1, 1, 1)

    def upload(self, memory: Memory, values: np.ndarray) -> None:
        if values.nbytes <= _IMMEDIATE_BYTES:
            return self.write_immediate(memory, values.tobytes())
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for buffer, offset, start, length in memory.pieces(data.size, _PIECE):
            staging = self._take(MapMode.WRITE, length)
            staging.contents()[:length] = data[start : start + length]
            with LOCK:
                lib.wgpuBufferUnmap(staging.buffer)
                lib.wgpuCommandEncoderCopyBufferToBuffer(
                    self._queue.encoder(), staging.buffer, 0, buffer, offset, _in_words(length)
                )
                staging.request(self._queue.submit())
            self._give_back(staging)

    def download(self, memory: Memory, values: np.ndarray) -> None:
        """Fill a row-major array."""
        if not values.nbytes:
            return
        data = values.reshape(-1).view(np.uint8)
        on_the_way: collections.deque[tuple[_Staging, np.ndarray]] = collections.deque()
        for buffer, offset, start, length in memory.pieces(data.size, _PIECE):
            staging = self._take(MapMode.READ, length)
            with LOCK:
                lib.wgpuCommandEncoderCopyBufferToBuffer(
                    self._queue.encoder(), buffer, offset, staging.buffer, 0, _in_words(length)
                )
                staging.request(self._queue.submit())
            on_the_way.append((staging, data[start : start + length]))
            if len(on_the_way) == _DEPTH:
                self._receive(*on_the_way.popleft())
        for pair in on_the_way:
            self._receive(*pair)

    def _receive(self, staging: _Staging, target: np.ndarray) -> None:
        target[:] = staging.contents()[: target.size]
        lib.wgpuBufferUnmap(staging.buffer)
        self._give_back(staging)

    def statistics(self) -> dict[str, int]:
        held = sum(size * len(idle) for (_, size), idle in list(self._idle.items()))
        counts = {"pinned_allocations": self._allocations, "pinned_uses": self._uses}
        return {"pinned_bytes": held, **counts}

    def release(self) -> None:
        self._idle.clear()


@functools.cache
def transfers() -> Transfers:
    return Transfers()

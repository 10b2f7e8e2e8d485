"""Memory on the device. Each array has buffers of its own, not a part of a large one: wgpu cannot
bind one buffer both to read and to write, and it orders all the dispatches that share a buffer."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from wgpu import BufferUsage

from functrace.core.devices import Block
from functrace.kernels.allocator import Pool
from functrace.kernels.backends.wgpu.capabilities import capabilities
from functrace.kernels.backends.wgpu.queue import LOCK, queue

_USAGE = BufferUsage.STORAGE | BufferUsage.COPY_SRC | BufferUsage.COPY_DST
_MAX_BYTES = 1 << 38  # beyond any adapter; a system that overcommits might grant page after page
_POOL_LIMIT = 1 << 33
_SPARE = 64 << 20


class Memory:
    """The handle of a block: one buffer for each page."""

    __slots__ = ("page_bytes", "pages")

    def __init__(self, pages: list[Any], page_bytes: int) -> None:
        self.pages, self.page_bytes = pages, page_bytes

    def pieces(self, size: int, longest: int) -> Iterator[tuple[Any, int, int, int]]:
        """Its first `size` bytes, each as (buffer, offset there, offset in the block, length)."""
        step = min(longest, self.page_bytes)
        for start in range(0, size, step):
            page, offset = divmod(start, self.page_bytes)
            yield self.pages[page], offset, start, min(step, size - start)


class _Pool(Pool):
    """It frees buffers itself, as cached bind groups keep their objects alive."""

    def __init__(self) -> None:
        super().__init__(self._new_block, _POOL_LIMIT, _SPARE)
        self._queue = queue()
        # Held here, a block is not finalized along with a cycle of garbage that has it on loan.
        self._sizes: dict[Memory, int] = {}

    @property
    def reserved_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    def _new_block(self, size: int) -> Block:
        memory = Memory([], page := capabilities().page_bytes)
        if self._queue.doomed:
            with LOCK:
                self._queue.submit()
        with contextlib.suppress(MemoryError):
            if size <= _MAX_BYTES:
                for start in range(0, size, page):
                    fields = {"usage": _USAGE, "size": min(page, size - start)}
                    memory.pages.append(self._queue.connection.made("Buffer", fields))
                self._sizes[memory] = size
                return memory, None
        self._queue.doomed += memory.pages
        held = f"{self.reserved_bytes:,} are held"
        raise MemoryError(f"Cannot allocate {size:,} bytes on the GPU, where {held}.")

    def discard(self, block: Block) -> None:
        self._queue.doomed.extend(block[0].pages)
        del self._sizes[block[0]]

    def release(self) -> None:
        """The driver gets memory back only once the work that uses it has finished."""
        super().release()
        self._queue.synchronize()


@functools.cache
def pool() -> Pool:
    return _Pool()

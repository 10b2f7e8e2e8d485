"""A caching allocator for results and scratch, so that a steady loop allocates nothing."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import CPU, Block, Device, Handle
from functrace.core.locks import hold_during_fork
from functrace.core.resources import free_address_space, usable_memory
from functrace.core.types import ArrayType, ceil_div

_SMALL = 1 << 14
_MAX_SMALL_BLOCKS = 1024  # of each size
_BETWEEN_REVIEWS = 1 << 22  # in bytes allocated


class Lease:
    """A block on loan. It goes back to its pool when the last array or view of it is gone."""

    __slots__ = ("bin", "block")  # an `__init__` would double the time that it takes to make one
    bin: "Bin"
    block: Block
    _is_exiting = staticmethod(sys.is_finalizing)  # by then, globals may have gone

    def __del__(self) -> None:
        bin = self.bin
        bin.free.append(self.block)
        if len(bin.free) > bin.room and not self._is_exiting():
            bin.pool.make_room(bin)


class Bin:
    """The free list of one size class. It needs no lock: a list's append and pop are atomic.

    It may hold `room` blocks without asking its pool, so a steady loop does no accounting.
    """

    __slots__ = ("count", "free", "missed_at", "pool", "room", "size")

    def __init__(self, pool: "Pool", size: int) -> None:
        self.pool, self.size, self.room = pool, size, 0
        self.free: list[Block] = []
        self.count = 0  # of blocks, free or on loan
        self.missed_at = 0  # the bytes that the pool had allocated when this last had no free block

    def drop(self, count: int) -> None:
        with contextlib.suppress(IndexError):  # another thread may take one
            for _ in range(count):
                self.pool.discard(self.free.pop())
                self.count -= 1

    def lease(self) -> Lease:
        try:
            block = self.free.pop()
        except IndexError:
            block = self.pool.enlarge(self)
        lease = Lease()
        lease.bin, lease.block = self, block
        return lease


class Pool:
    """Keeps freed blocks for reuse, up to about `limit` bytes.

    Before it allocates more, it cuts them down to the most that was ever on loan, or to `spare`
    bytes. `headroom()` is how much more the system would grant.
    """

    def __init__(
        self,
        allocate: Callable[[int], Block],
        limit: int,
        spare: float = math.inf,
        headroom: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._allocate, self.limit, self._spare, self._headroom = allocate, limit, spare, headroom
        self._bins: dict[int, Bin] = {}
        self._promised = 0  # the bytes that all bins have room for
        self._allocated = self._reviewed_at = 0  # running totals of bytes
        # A collection can free a block in the middle of a trim, so nothing may wait for this.
        self.trimming = threading.Lock()

    def bin(self, size: int) -> Bin:
        """Sizes round up by at most an eighth, so that similar arrays share blocks."""
        step = max(64, 1 << max(size.bit_length() - 4, 0))
        size = max(ceil_div(size, step), 1) * step
        return self._bins.get(size) or self._bins.setdefault(size, Bin(self, size))

    @property
    def idle_bytes(self) -> int:
        return sum(bin.size * len(bin.free) for bin in list(self._bins.values()))

    def allocate_anew(self, size: int) -> Block:
        try:
            return self._allocate(size)
        except MemoryError:
            self.release()
            return self._allocate(size)

    def discard(self, block: Block) -> None:
        """Called as a block leaves the pool, which frees it if it has an owner."""

    def enlarge(self, bin: Bin) -> Block:
        """A new block for an empty bin."""
        bin.missed_at = self._allocated = self._allocated + bin.size
        peak = 0
        if self._allocated - self._reviewed_at > _BETWEEN_REVIEWS:
            self._reviewed_at, bins = self._allocated, list(self._bins.values())
            peak = bin.size + sum(b.size * (b.count - len(b.free)) for b in bins)
            if self.idle_bytes > (most := max(self._spare, peak)) and self.trimming.acquire(False):
                try:
                    self._trim(most)
                finally:
                    self.trimming.release()
        block = self.allocate_anew(bin.size)
        bin.count += 1
        self._spare = max(self._spare, peak)  # only now, as the system may have refused
        return block

    def make_room(self, bin: Bin) -> None:
        """Account for a bin that has outgrown its room, and free blocks if there are too many."""
        if bin.size <= _SMALL and len(bin.free) > _MAX_SMALL_BLOCKS:
            bin.drop(len(bin.free) - _MAX_SMALL_BLOCKS)
        if self.trimming.acquire(blocking=False):
            try:
                self._fit(bin)
                # Idle blocks must not take the room that NumPy's allocations need.
                limit = self.limit if bin.size <= _SMALL else min(self.limit, self._headroom() / 8)
                if self._promised > limit * 1.25:
                    self._trim(limit)
            finally:
                self.trimming.release()

    def _fit(self, bin: Bin) -> None:
        count = len(bin.free)
        self._promised += (count - bin.room) * bin.size
        bin.room = count

    def _trim(self, limit: float) -> None:
        excess = int(max(self.idle_bytes - limit, 0))
        for bin in sorted(list(self._bins.values()), key=lambda bin: bin.missed_at):
            count = min(len(bin.free), max(0, ceil_div(excess, bin.size)))
            if count:
                bin.drop(count)
            excess -= count * bin.size
            self._fit(bin)

    def release(self) -> None:
        """Give back every block that is not in use."""
        for bin in list(self._bins.values()):
            bin.drop(len(bin.free))


class _Mirror:
    """Some bytes on a device with no array module, read and written whole by transfers."""

    def __init__(self, device: Device, handle: Handle, size: int) -> None:
        self._device, self._handle, self._type = device, handle, ArrayType((size,), dtypes.uint8)

    def copy(self) -> np.ndarray:
        return self._device.download(self._handle, self._type)

    def view(self, dtype: Any) -> np.ndarray:
        return self.copy().view(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.copy()

    def __getitem__(self, index: Any) -> Any:
        return self.copy()[index]

    def __setitem__(self, whole: Any, values: Any) -> None:
        values = np.broadcast_to(np.asarray(values, np.uint8), self._type.shape)
        self._device.upload(self._handle, values)


def bytes_at(device: Device, handle: Handle, size: int) -> Any:
    """A buffer over some memory, which it does not keep alive. For the debugging tools."""
    if device.xp is None:
        return _Mirror(device, handle, size)
    return device.view(None, handle, ArrayType((size,), dtypes.uint8))


HOST_POOL = Pool(CPU.allocate, usable_memory() // 8, 64 << 20, free_address_space)
hold_during_fork(HOST_POOL.trimming)
CPU.reserves.append(HOST_POOL)

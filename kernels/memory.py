"""Pools of memory for results and scratch, so that a steady loop allocates nothing."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import cuda_view, host_view
from functrace.core.devices import CPU, CUDA, Device
from functrace.core.types import ArrayType, ceil_div

Block = tuple[int, Any]  # an address, and the object that owns the memory there

_SMALL = 1 << 14
_MOST_SMALL_BLOCKS = 1024  # of each size


class Lease:
    """A block on loan. It goes back to its pool when the last array or view of it is gone."""

    __slots__ = ("bin", "block")  # an `__init__` would double the time that it takes to make one
    bin: "Bin"
    block: Block

    def __del__(self) -> None:
        bin = self.bin
        bin.free.append(self.block)
        if len(bin.free) > bin.room:
            bin.pool.make_room(bin)


class Bin:
    """The free blocks of one size. It needs no lock: a list's append and pop are atomic.

    It may hold `room` blocks without asking its pool, so a steady loop does no accounting.
    """

    __slots__ = ("free", "pool", "room", "size")

    def __init__(self, pool: "Pool", size: int) -> None:
        self.pool, self.size, self.room = pool, size, 0
        self.free: list[Block] = []

    def lease(self) -> Lease:
        try:
            block = self.free.pop()
        except IndexError:
            block = self.pool.allocate_anew(self.size)
        lease = Lease()
        lease.bin, lease.block = self, block
        return lease


class Pool:
    """Keeps freed blocks for reuse, up to about `limit` bytes."""

    def __init__(self, allocate: Callable[[int], Block], limit: int) -> None:
        self._allocate, self.limit = allocate, limit
        self._bins: dict[int, Bin] = {}
        self._promised = 0  # the bytes that all bins have room for
        self._trimming = threading.Lock()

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

    def make_room(self, bin: Bin) -> None:
        """Account for a bin that has outgrown its room, and free blocks if there are too many."""
        if bin.size <= _SMALL:
            del bin.free[_MOST_SMALL_BLOCKS:]
        # A collection can free a block in the middle of a trim, so this must not wait.
        if self._trimming.acquire(blocking=False):
            try:
                self._fit(bin)
                if self._promised > self.limit + self.limit // 4:
                    self._trim(bin)
            finally:
                self._trimming.release()

    def _fit(self, bin: Bin) -> None:
        count = len(bin.free)
        self._promised += (count - bin.room) * bin.size
        bin.room = count

    def _trim(self, newest: Bin) -> None:
        excess = self.idle_bytes - self.limit
        for bin in sorted(list(self._bins.values()), key=lambda bin: bin is newest):
            count = min(len(bin.free), max(0, ceil_div(excess, bin.size)))
            del bin.free[:count]
            excess -= count * bin.size
            self._fit(bin)

    def release(self) -> None:
        """Give back every block that is not in use."""
        for bin in list(self._bins.values()):
            bin.free.clear()


def bytes_at(device: Device, address: int, size: int) -> Any:
    """A NumPy or CuPy view of some memory, which it does not keep alive."""
    view = cuda_view if device is CUDA else host_view
    return view(None, address, ArrayType((size,), dtypes.uint8))


def _physical_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 16 << 30


def _allocate_on_host(size: int) -> Block:
    try:
        owner = np.empty(size + 64, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(f"Cannot allocate {size:,} bytes of host memory.") from None
    return ceil_div(owner.ctypes.data, 64) * 64, owner


HOST_POOL = Pool(_allocate_on_host, _physical_memory() // 8)
CPU.reserves.append(HOST_POOL)

"""Pools of memory for results and scratch, so that a steady loop allocates nothing."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core.devices import CPU

Block = tuple[int, Any]  # an address, and the object that owns the memory there

_SMALL = 1 << 14
_MOST_SMALL_BLOCKS = 1024  # of each size


class Lease:
    """A block on loan. It goes back to its pool when the last array or view of it is gone."""

    __slots__ = ("bin", "block")

    def __init__(self, bin: "Bin", block: Block) -> None:
        self.bin, self.block = bin, block

    def __del__(self) -> None:
        bin = self.bin
        if bin.size > _SMALL:
            bin.pool.keep(bin, self.block)
        elif len(bin.free) < _MOST_SMALL_BLOCKS:
            bin.free.append(self.block)


class Bin:
    """The free blocks of one size. It needs no lock: a list's append and pop are atomic."""

    __slots__ = ("free", "pool", "size")

    def __init__(self, pool: "Pool", size: int) -> None:
        self.pool, self.size = pool, size
        self.free: list[Block] = []

    def lease(self) -> Lease:
        try:
            return Lease(self, self.free.pop())
        except IndexError:
            return Lease(self, self.pool.allocate_anew(self.size))


class Pool:
    """Keeps freed blocks for reuse, up to about `limit` bytes."""

    def __init__(self, allocate: Callable[[int], Block], limit: int) -> None:
        self._allocate, self.limit = allocate, limit
        self._bins: dict[int, Bin] = {}
        self._unchecked = 0
        self._trimming = threading.Lock()

    def bin(self, size: int) -> Bin:
        """Sizes round up by at most an eighth, so that similar arrays share blocks."""
        step = max(64, 1 << max(size.bit_length() - 4, 0))
        size = max(-(-size // step), 1) * step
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

    def keep(self, bin: Bin, block: Block) -> None:
        bin.free.append(block)
        self._unchecked += bin.size
        # A collection can free a block in the middle of a trim, so this must not wait.
        if self._unchecked > self.limit // 4 and self._trimming.acquire(blocking=False):
            try:
                self._unchecked = 0
                self._trim(bin)
            finally:
                self._trimming.release()

    def _trim(self, newest: Bin) -> None:
        excess = self.idle_bytes - self.limit
        for bin in sorted(list(self._bins.values()), key=lambda bin: bin is newest):
            count = min(len(bin.free), max(0, -(-excess // bin.size)))
            del bin.free[:count]
            excess -= count * bin.size

    def release(self) -> None:
        """Give back every block that is not in use."""
        for bin in list(self._bins.values()):
            bin.free.clear()


def _physical_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 16 << 30


def _allocate_on_host(size: int) -> Block:
    try:
        owner = np.empty(size + 64, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(f"Cannot allocate {size:,} bytes of host memory.") from None
    return -(-owner.ctypes.data // 64) * 64, owner


HOST_POOL = Pool(_allocate_on_host, _physical_memory() // 8)
CPU.reserves.append(HOST_POOL)

"""What the CPU devices of a team share, and what each keeps to itself: its part of the cores.

Each device's thread has a seat: a row of a board that compiled code finds through thread-local
storage. Devices meet there to exchange the addresses of their buffers.
"""

import numpy as np

from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.threads import pool
from functrace.kernels.backends.cpu.threads.thread_words import OWN_POOL, SEAT

# The words of a seat. After them, for each device, comes how often this one has come to meet it.
NUMBER, ROW_LENGTH, HAS_LEFT, GAVE_UP, SUBJECT, ARGUMENTS, MUST_STOP, MEETINGS = range(8)
_LINE = 16  # words; no two seats share a cache line


class Seats:
    def __init__(self, count: int) -> None:
        length = ceil_div(MEETINGS + count, _LINE) * _LINE
        words = np.zeros((count + 1) * length, np.int64)
        start = -words.ctypes.data % (8 * _LINE) // 8
        self._board = words[start : start + count * length].reshape(count, length)
        self._board[:, NUMBER], self._board[:, ROW_LENGTH] = range(count), length
        pool.pool()  # code also refers to that one
        self._pools = [pool.pool(position) for position in range(count)]

    def take(self, position: int) -> None:
        """Make the calling thread that device's."""
        SEAT.set(self._board[position].ctypes.data)
        OWN_POOL.set(self._pools[position].address)

    def reset(self) -> None:
        self._board[:, HAS_LEFT] = 0
        share = max(config.num_threads // len(self._pools), 1)
        for own in self._pools:
            if own.threads != share:
                own.resize(share)

    def stop(self) -> None:
        self._board[:, MUST_STOP] = 1

    def leave(self, position: int) -> bool:
        """Tell the others not to wait for this device. The result is whether it gave up on one."""
        self._board[position, HAS_LEFT] = 1
        return bool(self._board[position, GAVE_UP])

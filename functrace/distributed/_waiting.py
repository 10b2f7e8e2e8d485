"""Waiting for other processes, and lending them one's cores meanwhile.

A collective ends when the slowest process arrives, and cores are never equally quick. So a process
that waits says so on a board that its host's others read, and their kernels take more threads.
"""

import functools
import os
import time
from typing import Any

import numpy as np

from functrace.core.devices import load
from functrace.core.resources import is_crowded
from functrace.distributed._windows import shared_bytes

_POOL = "functrace.kernels.backends.cpu.threads.pool:pool"
# In seconds. A process that waits first yields its core, then sleeps between looks.
_BEFORE_LENDING, _PATIENCE, _NAP = 0.001, 0.02, 0.0002
_MAX_GROWTH = 4  # of a process's threads
_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Waiter:
    """MPI's own wait spins, which starves processes that share a core and shuts out Ctrl-C."""

    def __init__(self) -> None:
        # How many cores each process lends, and this one's place there. Alone, nobody borrows.
        self._board, self._place, self._share = np.zeros(1, np.int64), 0, 1

    def pool_cores(self, mpi: Any, peers: Any, share: int) -> None:
        """`peers` may all use the same cores, of which each has `share` to itself."""
        if peers.size == 1 or not (shared := shared_bytes(mpi, peers, 8 * peers.size)):
            return
        self._board, self._place, self._share = shared[1].view(np.int64), peers.rank, share
        pool, most = load(_POOL)(), share * min(peers.size, _MAX_GROWTH)
        pool.borrow_from(self._board, self._place, share, most)
        # MPI deletes this attribute as it ends, before it takes the board away.
        mpi.COMM_SELF.Set_attr(
            mpi.Comm.Create_keyval(delete_fn=lambda *_: pool.stop_borrowing()), 0
        )

    def __call__(self, request: Any) -> None:
        start, loan = time.perf_counter(), None
        try:
            while not request.Test():
                waited = time.perf_counter() - start
                if loan is None and waited > _BEFORE_LENDING and len(self._board) > 1:
                    # On a crowded machine, more threads would only wait for each other.
                    loan = self._board[self._place] = 0 if is_crowded() else self._share
                if waited > _PATIENCE or loan and not self._board.all():
                    time.sleep(_NAP)
                else:
                    _give_way()
        finally:
            self._board[self._place] = 0

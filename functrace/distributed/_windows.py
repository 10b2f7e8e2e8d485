"""Sums among the processes of one host, through a shared-memory window of MPI's.

MPI's own reductions copy each element several times, through memory that they allocate anew. Here
an array passes through the window in rounds that stay in the caches. Each process adds up one piece
of each round, in the order of the ranks: so all get the same bits, in every run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core.types import ceil_div

MIN_BYTES = 1 << 20  # for less, MPI's own is as quick
_MAX_PIECE, _MAX_WINDOW = 1 << 18, 1 << 24  # bytes; a container may have only 64 MiB to share
_LINE = 64


def shared_bytes(mpi: Any, group: Any, size: int) -> tuple[Any, np.ndarray] | None:
    """A window and its memory, which starts as zeros. None unless all of `group` can map it."""
    host = group.Split_type(mpi.COMM_TYPE_SHARED)
    is_one_host, window = host.size == group.size, None
    host.Free()
    if not is_one_host:
        return None
    try:
        window = mpi.Win.Allocate_shared(0 if group.rank else size + _LINE, comm=group)
        memory = np.frombuffer(window.Shared_query(0)[0], np.uint8)
        memory = memory[-memory.ctypes.data % _LINE :][:size]
        window.Lock_all(mpi.MODE_NOCHECK)  # it never blocks, but `Sync` needs it
        if not group.rank:
            memory[:] = 0
    except (mpi.Exception, NotImplementedError):
        window = None
    return (window, memory) if all(group.allgather(window is not None)) else None


class Window:
    """Each process has a row of pieces, one for each to add up. The last row has the sums."""

    def __init__(self, group: Any, window: Any, memory: np.ndarray, wait: Callable[[Any], None]):
        self._group, self._window, self._wait = group, window, wait
        self._rows = memory.reshape(group.size + 1, -1)

    @classmethod
    def opened(cls, mpi: Any, group: Any, wait: Callable[[Any], None]) -> "Window | None":
        """All of `group` must ask at once. `wait` completes a request."""
        pieces = group.size * (group.size + 1)
        piece = min(_MAX_PIECE, ceil_div(_MAX_WINDOW // pieces, _LINE) * _LINE)
        shared = shared_bytes(mpi, group, piece * pieces)
        return shared and cls(group, *shared, wait)

    def _meet(self) -> None:
        self._window.Sync()
        self._wait(self._group.Ibarrier())
        self._window.Sync()

    def add(self, sent: np.ndarray, received: np.ndarray) -> None:
        """Sum `sent` over the group: all of a vector, or of a matrix the row that has our rank."""
        add = _sum_of_vector if sent.ndim == 1 else _sum_of_row
        with np.errstate(all="ignore"):
            add(self._rows.view(sent.dtype), self._group.rank, sent, received, self._meet)


def _sum_of_vector(
    rows: np.ndarray, rank: int, sent: np.ndarray, received: np.ndarray, meet: Callable[[], None]
) -> None:
    count, step = len(rows) - 1, rows.shape[1]
    for start in range(0, len(sent), step):
        used = rows[:, : len(sent) - start]
        length = ceil_div(used.shape[1], count)
        piece = used[:, rank * length : (rank + 1) * length]
        used[rank] = sent[start : start + step]
        meet()
        _add_rows(piece[:count], piece[count])
        meet()
        received[start : start + step] = used[count]


def _sum_of_row(
    rows: np.ndarray, rank: int, sent: np.ndarray, received: np.ndarray, meet: Callable[[], None]
) -> None:
    pieces = rows[:-1].reshape(len(sent), len(sent), -1)
    step = pieces.shape[2]
    for start in range(0, len(received), step):
        used = pieces[..., : len(received) - start]
        used[rank] = sent[:, start : start + step]
        meet()
        _add_rows(used[:, rank], received[start : start + step])
        meet()


def _add_rows(terms: np.ndarray, total: np.ndarray) -> None:
    np.add(terms[0], terms[1], total)
    for term in terms[2:]:
        np.add(total, term, total)

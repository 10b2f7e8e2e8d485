"""Noticing a process that has frozen, or whose host is cut off. A launcher sees only an exit."""

import threading
from collections.abc import Callable
from typing import Any

_BEATS = 20  # within the timeout


class Heartbeat:
    """Each process signals the next in a ring, and calls `on_silence(rank)` of the previous."""

    def __init__(
        self, mpi: Any, communicator: Any, seconds: float, on_silence: Callable[[int], Any]
    ) -> None:
        self._mpi, self._link, self._on_silence = mpi, communicator, on_silence
        self._period, self._closed = seconds / _BEATS, threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True, name="functrace heartbeat")
        self._thread.start()

    def _beat(self) -> None:
        link, missed = self._link, 0
        previous, following = (link.rank - 1) % link.size, (link.rank + 1) % link.size
        # It counts beats and not time, so a job that is suspended as a whole goes on afterwards.
        while not self._closed.wait(self._period) and not self._mpi.Is_finalized():
            link.Isend(b"", following).Free()
            missed += 1
            # MPI may need one look to take a message in, and another to show it.
            while link.Iprobe(previous) or link.Iprobe(previous):
                link.Recv(bytearray(), previous)
                missed = 0
            if missed > _BEATS:
                self._on_silence(previous)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

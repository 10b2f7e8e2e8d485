"""A store of keys, and named barriers, that a job's processes share. Any thread may use them.

Libraries such as Orbax coordinate their background work so. A thread of the first process keeps the
values, and the others ask it through MPI.
"""

import collections
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_NAP = 0.002
_ANSWER_SECONDS = 300  # the first process may not have opened its store yet


class Store:
    """It has the methods of JAX's coordination client. Times are in milliseconds."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._mpi, self._link = mpi, communicator
        self._values: dict[str, str] = {}
        self._arrivals = collections.Counter[str]()  # of all processes, kept by the first
        self._rounds = collections.Counter[str]()  # of this one
        self._asking, self._closed = threading.Lock(), threading.Event()
        self._server = threading.Thread(target=self._serve, daemon=True, name="functrace store")

    def opened(self) -> "Store":
        """Its thread starts only when a library asks for the store, which all processes do."""
        with self._asking:
            if self._link.rank == 0 and self._server.ident is None:
                self._server.start()
        return self

    def close(self) -> None:
        self._closed.set()
        if self._server.is_alive():
            self._server.join()

    def _received(self, source: int) -> tuple[int, Any] | None:
        """It polls, since MPI's own wait would keep a core busy."""
        status = self._mpi.Status()
        if not self._link.Iprobe(source, status=status):
            return None
        self._link.Recv(text := bytearray(status.Get_count()), status.Get_source())
        return status.Get_source(), json.loads(text)

    def _serve(self) -> None:
        while not self._closed.is_set():
            if (found := self._received(self._mpi.ANY_SOURCE)) is None:
                self._closed.wait(_NAP)
                continue
            with self._asking:
                answer = self._answer(*found[1])
            self._link.Send(json.dumps(answer).encode(), found[0])

    def _answer(self, request: str, key: str, value: Any) -> Any:
        below = lambda: [name for name in self._values if name.startswith(key.rstrip("/") + "/")]
        if request == "list":
            return [(name, self._values[name]) for name in sorted(below())]
        if request == "count":
            self._arrivals[key] += value
            return self._arrivals[key]
        old = self._values.get(key)
        if request == "set" or request == "add" and old is None:
            self._values[key] = value
        for name in [key, *below()] if request == "delete" else ():
            self._values.pop(name, None)
        return old

    def _ask(self, request: str, key: str, value: Any = None) -> Any:
        with self._asking:
            if self._link.rank == 0:
                return self._answer(request, key, value)
            self._link.Send(json.dumps([request, key, value]).encode(), 0)
            return _awaited(lambda: self._received(0), 1000 * _ANSWER_SECONDS, "process 0")[1]

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None:
        old = self._ask("set" if allow_overwrite else "add", key, value)
        if old is not None and not allow_overwrite:
            raise RuntimeError(f"ALREADY_EXISTS: the key {key!r} has a value.")

    def key_value_try_get(self, key: str) -> str:
        if (value := self._ask("get", key)) is None:
            raise RuntimeError(f"NOT_FOUND: the key {key!r} has no value.")
        return value

    def blocking_key_value_get(self, key: str, timeout_in_ms: float) -> str:
        return _awaited(lambda: self._ask("get", key), timeout_in_ms, f"the key {key!r}")

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]:
        """The keys below this one, as in a folder, with their values."""
        return [(name, value) for name, value in self._ask("list", key)]

    def key_value_delete(self, key: str) -> None:
        """Delete it, and those below it."""
        self._ask("delete", key)

    def wait_at_barrier(
        self, barrier_id: str, timeout_in_ms: float, process_ids: Sequence[int] | None = None
    ) -> None:
        self._rounds[barrier_id] += 1
        wanted = self._rounds[barrier_id] * (len(process_ids or ()) or self._link.size)
        self._ask("count", barrier_id, 1)
        is_full = lambda: self._ask("count", barrier_id, 0) >= wanted or None
        _awaited(is_full, timeout_in_ms, f"the others at the barrier {barrier_id!r}")


def _awaited(look: Callable[[], Any], milliseconds: float, what: str) -> Any:
    deadline = time.monotonic() + milliseconds / 1000
    while (found := look()) is None:
        if time.monotonic() > deadline:
            raise RuntimeError(f"DEADLINE_EXCEEDED: waited {milliseconds} ms for {what}.")
        time.sleep(_NAP)
    return found

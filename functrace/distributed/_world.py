"""Collectives on NumPy arrays, through MPI."""

import functools
import hashlib
import itertools
from typing import Any

import numpy as np

from functrace.core.axes import Groups, Pattern
from functrace.core.errors import ShapeError, located, user_source
from functrace.distributed import _windows
from functrace.distributed._waiting import Waiter

_MAX_DESCRIPTION = 300
_MAX_MESSAGE = 1 << 30  # in bytes; before version 4, MPI counts in 32 bits
_NAMES = {"gather": "all_gather", "scatter": "psum_scatter", "swap": "all_to_all"}


def _bytes(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1).view(np.uint8)


@functools.lru_cache(maxsize=1024)
def _fingerprint(pattern: Pattern | None, what: str) -> np.ndarray:
    """A hash and its negative. Their maxima over all processes are these two only if all agree."""
    digest = hashlib.blake2b(f"{pattern} {what}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little") * np.array([1, -1], np.int64)


def _differences(texts: list[str]) -> list[str]:
    """The texts, cut down to the place where they begin to differ."""
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts))
    start = max(len(list(alike)) - _MAX_DESCRIPTION // 2, 0)
    end = start + _MAX_DESCRIPTION
    return ["..." * bool(start) + x[start:end] + "..." * (len(x) > end) for x in texts]


class MpiWorld:
    """`mpi` is the module `mpi4py.MPI`."""

    def __init__(self, mpi: Any, communicator: Any, link: str, wait: Waiter) -> None:
        self._mpi, self._everyone, self.link, self._wait = mpi, communicator, link, wait
        self.rank, self.size = self._everyone.rank, self._everyone.size
        self._subgroups: dict[Groups | None, Any] = {None: self._everyone}
        self._windows: dict[Groups | None, _windows.Window | None] = {}

    def among(self, ranks: tuple[int, ...]) -> "MpiWorld":
        if len(ranks) == self.size:
            return self
        group = self._everyone.Get_group().Incl(ranks)
        return MpiWorld(self._mpi, self._everyone.Create_group(group), self.link, self._wait)

    def require_agreement(self, pattern: Pattern | None, what: str) -> None:
        """Wait for all processes. MPI itself would hang or mix up data if their calls differed."""
        mine, largest = _fingerprint(pattern, what), np.empty(2, np.int64)
        self._wait(self._everyone.Iallreduce(mine, largest, self._mpi.MAX))
        if largest[0] == -largest[1]:
            return
        name = pattern and _NAMES.get(pattern.op, f"p{pattern.op}")
        doing = f"calls {name}{str(pattern).removeprefix(pattern.op)} {what}" if pattern else what
        texts, sources = zip(*self._everyone.allgather((doing, str(user_source()))))
        shown = _differences(list(texts))
        lines = [
            f"Process {rank} {shown[rank]}"
            + (f" at {sources[rank]}" if text.startswith("calls") else "")
            for rank, text in enumerate(texts)
            if texts.index(text) == rank
        ]
        remedy = (
            "All must make the same collective calls, in one order, with equal shapes and types."
        )
        raise ShapeError(located("The processes disagree about a collective.", *lines, remedy))

    def _group(self, groups: Groups | None) -> Any:
        if groups and groups not in self._subgroups:
            mine = next(group for group in groups if self.rank in group)
            self._subgroups[groups] = self._everyone.Split(
                groups.index(mine), mine.index(self.rank)
            )
        return self._subgroups[groups]

    def _window(self, groups: Groups | None) -> _windows.Window | None:
        if groups not in self._windows:
            self._windows[groups] = _windows.Window.opened(
                self._mpi, self._group(groups), self._wait
            )
        return self._windows[groups]

    def exchange(self, pattern: Pattern, what: str, sent: np.ndarray, received: np.ndarray) -> None:
        self.require_agreement(pattern, what)
        group = self._group(pattern.groups)
        # Open MPI's sums of short integers saturate, where ours must wrap.
        widens = pattern.op in ("sum", "scatter") and sent.dtype.kind in "iu" and sent.itemsize < 4
        dtype = np.dtype(np.int32) if widens else sent.dtype
        step = max(_MAX_MESSAGE // (dtype.itemsize * group.size), 1)
        for start in range(0, sent.shape[-1], step):
            part, target = (x[..., start : start + step] for x in (sent, received))
            is_direct = target.flags.c_contiguous and not widens
            into = target if is_direct else np.empty(target.shape, dtype)
            self._send(group, pattern, np.ascontiguousarray(part, dtype), into)
            if not is_direct:
                target[...] = into

    def _send(self, group: Any, pattern: Pattern, sent: np.ndarray, received: np.ndarray) -> None:
        op = pattern.op
        is_large = op in ("sum", "scatter") and sent.nbytes >= _windows.MIN_BYTES
        if is_large and group.size > 1 and (window := self._window(pattern.groups)):
            window.add(sent, received)
        elif op == "sum":
            group.Allreduce(sent, received, self._mpi.SUM)
        elif op == "scatter":
            group.Reduce_scatter_block(sent, received, self._mpi.SUM)
        elif op == "gather":
            group.Allgather(_bytes(sent), _bytes(received))
        elif op == "swap":
            group.Alltoall(_bytes(sent), _bytes(received))
        elif op == "permute":
            self._permute(dict(pattern.pairs), _bytes(sent), _bytes(received))
        else:
            self._extreme(group, op, sent, received)

    def _permute(self, destinations: dict[int, int], sent: np.ndarray, into: np.ndarray) -> None:
        sources, nobody = {to: source for source, to in destinations.items()}, self._mpi.PROC_NULL
        if self.rank not in sources:
            into[:] = 0
        to, source = destinations.get(self.rank, nobody), sources.get(self.rank, nobody)
        self._everyone.Sendrecv(sent, to, recvbuf=into, source=source)

    def _extreme(self, group: Any, op: str, sent: np.ndarray, received: np.ndarray) -> None:
        """MPI's maximum of floats may lose a NaN, and differ between processes at zero. So values
        travel as signed integers in the same order, among which a NaN always wins."""
        kind, bits = sent.dtype.kind, sent.view(f"i{sent.itemsize}")
        limits = np.iinfo(bits.dtype)

        def reordered(x: np.ndarray) -> np.ndarray:  # its own inverse
            if kind == "f":
                return np.where(x < 0, x ^ limits.max, x)
            return x ^ limits.min if kind == "u" else x

        keys = reordered(bits)
        if kind == "f":
            keys[np.isnan(sent)] = getattr(limits, op)
        best = np.empty_like(keys)
        group.Allreduce(keys, best, getattr(self._mpi, op.upper()))
        received[...] = reordered(best).view(sent.dtype)

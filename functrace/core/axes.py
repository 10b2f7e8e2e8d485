"""Named axes: those that enclosing calls of vmap bind, and the one that spans processes."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from functrace.core.errors import located

PROCESSES = "processes"
Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Pattern:
    """Who sends what to whom. Only members of one of the `groups` exchange anything.

    `op` is "sum", "max" or "min"; "gather", which adds an axis that runs over the members;
    "scatter", which sums and leaves each member its own slice of such an axis; "swap", which gives
    member i slice i of every member; or "permute", by the (source, destination) `pairs`.
    """

    op: str
    groups: Groups | None = None
    pairs: tuple[tuple[int, int], ...] = ()
    role: str = "values"  # so that one process's derivatives never meet another's values

    def __repr__(self) -> str:
        details = [f" {name}={x}" for name in ("groups", "pairs") if (x := getattr(self, name))]
        return f"{self.op}{''.join(details)} of {self.role}"


class World(Protocol):
    """The processes of a job."""

    rank: int
    size: int

    def exchange(self, pattern: Pattern, what: str, sent: np.ndarray, received: np.ndarray) -> None:
        """Fill `received`. Raises everywhere unless all pass the same `pattern` and `what`."""


class NamedAxis(NamedTuple):
    """Its members are the processes of `world`, the devices of a mesh, or the slices of a vmap."""

    name: Hashable
    size: int
    world: World | None = None
    of_devices: bool = False

    @property
    def is_alone(self) -> bool:
        """Whether its collectives are array operations at once, with no vmap to wait for."""
        return self.size == 1 and (self.of_devices or self.world is not None)

    def __repr__(self) -> str:
        return repr(self.name)


class _Bindings(threading.local):
    mapped: tuple[NamedAxis, ...] = ()  # the innermost last
    world: World | None = None  # set on the class, for all threads


bindings = _Bindings()


def set_world(world: World | None) -> None:
    _Bindings.world = world


def process_index() -> int:
    """This process's number in the job. It is 0 before `distributed.initialize()`."""
    return bindings.world.rank if bindings.world else 0


def process_count() -> int:
    """How many processes the job has. It is 1 before `distributed.initialize()`."""
    return bindings.world.size if bindings.world else 1


@contextlib.contextmanager
def mapping_over(name: Hashable, size: int, of_devices: bool = False) -> Iterator[None]:
    """Bind `name`, unless it is None, while a function is traced for vmap or shard_map."""
    outer = bindings.mapped
    bindings.mapped = outer if name is None else (*outer, NamedAxis(name, size, None, of_devices))
    try:
        yield
    finally:
        bindings.mapped = outer


def axis_named(name: Hashable) -> NamedAxis:
    world = [NamedAxis(PROCESSES, bindings.world.size, bindings.world)] if bindings.world else []
    known = [*reversed(bindings.mapped), *world]
    for axis in known:
        if axis.name == name:
            return axis
    remedy = (
        "Call functrace.distributed.initialize() first."
        if name == PROCESSES
        else f"Call this inside vmap(..., axis_name={name!r}), or use {PROCESSES!r} after "
        "functrace.distributed.initialize()."
    )
    raise NameError(located(f"Found an unbound axis name: {name!r}. Bound here: {known}.", remedy))

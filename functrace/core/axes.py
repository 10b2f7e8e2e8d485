"""Named axes: those that vmap and shard_map bind, and the one that spans processes."""

import contextlib
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from functrace.core.errors import located

PROCESSES = "processes"
HOST_LINK, MEMORY_LINK, NCCL_LINK = "host", "memory", "nccl"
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

    def group_size(self, members: int) -> int:
        return len(self.groups[0]) if self.groups else members

    def group_of(self, member: int, members: int) -> tuple[int, ...]:
        return next(group for group in self.groups or [tuple(range(members))] if member in group)

    def source_of(self, member: int) -> int | None:
        return next((source for source, to in self.pairs if to == member), None)

    def __repr__(self) -> str:
        details = [f" {name}={x}" for name in ("groups", "pairs") if (x := getattr(self, name))]
        return f"{self.op}{''.join(details)} of {self.role}"


class World(Protocol):
    """One's place among the processes of a job, or among the devices that run a program."""

    rank: int
    size: int
    link: str  # the best that joins them; see `Route`

    def exchange(self, pattern: Pattern, what: str, sent: np.ndarray, received: np.ndarray) -> None:
        """Fill `received`. Raises everywhere unless all pass the same `pattern` and `what`."""

    def __hash__(self) -> int: ...

    def among(self, ranks: tuple[int, ...]) -> "World":
        """Some of the processes, this one included."""

    def require_agreement(self, pattern: Pattern | None, what: str) -> None:
        """Wait for the other processes, and raise in all unless they pass the same."""


class Route(NamedTuple):
    """How an exchange travels among `size` members: the job's processes, or a mesh's devices.

    A back end that knows the `link` lowers the exchange to it. Any other goes through the host.
    """

    size: int
    link: str = HOST_LINK
    of_processes: bool = False

    def world(self) -> World:
        """The member that this thread runs."""
        if (world := bindings.world if self.of_processes else bindings.member) is None:
            raise RuntimeError(located("A collective ran without the others that take part in it."))
        return world


class NamedAxis(NamedTuple):
    """Its members are the processes of `world`, the devices of a mesh, or the slices of a vmap."""

    name: Hashable
    size: int
    world: World | None = None
    of_devices: bool = False
    is_checked: bool = False  # bound by a shard_map with `check_vma`

    @property
    def is_alone(self) -> bool:
        """Whether its collectives are array operations at once, with no vmap to wait for."""
        return self.size == 1 and (self.of_devices or self.world is not None)

    def __repr__(self) -> str:
        return repr(self.name)


class _Bindings(threading.local):
    mapped: tuple[NamedAxis, ...] = ()  # the innermost last
    world: World | None = None  # set on the class, for all threads
    member: World | None = None  # in a thread that runs a program for one device of a mesh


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
def mapping_over(
    name: Hashable, size: int, of_devices: bool = False, is_checked: bool = False
) -> Iterator[None]:
    """Bind `name`, unless it is None, while a function is traced for vmap or shard_map."""
    outer, axis = bindings.mapped, NamedAxis(name, size, None, of_devices, is_checked)
    bindings.mapped = outer if name is None else (*outer, axis)
    try:
        yield
    finally:
        bindings.mapped = outer


def checked_axes() -> tuple[NamedAxis, ...]:
    """The bound mesh axes along which reverse mode tells shared values from others."""
    innermost = {axis.name: axis for axis in bindings.mapped}.values()
    return tuple(axis for axis in innermost if axis.is_checked and axis.size > 1)


def joint_axis(axes: Sequence[NamedAxis]) -> NamedAxis:
    """Axes of a mesh as one, along which the first varies slowest."""
    name = axes[0].name if len(axes) == 1 else tuple(axis.name for axis in axes)
    return NamedAxis(name, math.prod(axis.size for axis in axes), of_devices=True)


def axis_named(name: Hashable) -> NamedAxis:
    world = [NamedAxis(PROCESSES, bindings.world.size, bindings.world)] if bindings.world else []
    known = [*reversed(bindings.mapped), *world]
    for axis in known:
        if axis.name == name:
            return axis
    remedy = (
        "Call functrace.distributed.initialize() first."
        if name == PROCESSES
        else f"Call this inside shard_map, pmap or vmap(..., axis_name={name!r}), or use "
        f"{PROCESSES!r} after functrace.distributed.initialize()."
    )
    raise NameError(located(f"Found an unbound axis name: {name!r}. Bound here: {known}.", remedy))

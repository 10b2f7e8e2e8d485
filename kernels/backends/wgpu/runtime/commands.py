"""A plan as commands for the queue. They name memory by its index in a call's table, which has the
plan's entries and then its scratch blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from functrace.core.devices import Handle
from functrace.kernels.backends.wgpu.capabilities import Shader

# A desktop's watchdog resets a GPU that spends a second or two on one submission. A slow GPU takes
# about a tenth of a second over this much work for each processor, or for each thread.
SUBMISSION_WORK, MAX_SERIAL_WORK = 1 << 31, 1 << 24


class Dispatch(NamedTuple):
    """Each binding is (index, page, bytes), where 0 bytes are all. The values of the loops'
    `counters` are its immediates. `work` counts operations, and ten for each byte moved."""

    shader: Shader
    grid: Sequence[int]
    bindings: Sequence[Sequence[int]]
    counters: Sequence[int] = ()
    work: int = 0


class Copy(NamedTuple):
    """Between first pages."""

    source: int
    source_offset: int
    target: int
    target_offset: int
    size: int


class Clear(NamedTuple):
    target: int


class OnHost(NamedTuple):
    """`run` gets the handles of these blocks. The `reason` is for `explain`."""

    run: Callable[[Sequence[Handle]], None]
    blocks: Sequence[int]
    reason: str


class Repeat(NamedTuple):
    """The iteration number is written to the block `counter` too, if it `is_stored`."""

    count: int  # type: ignore[assignment]
    counter: int
    is_stored: bool
    body: Sequence["Command"]


class While(NamedTuple):
    flag: int
    body: Sequence["Command"]


class Branch(NamedTuple):
    index: int  # type: ignore[assignment]
    cases: Sequence[Sequence["Command"]]


Command = Dispatch | Copy | Clear | OnHost | Repeat | While | Branch


class Script(NamedTuple):
    """`scratch` has the size of each scratch block."""

    commands: Sequence[Command]
    scratch: Sequence[int]


def walk(commands: Sequence[Command]) -> Iterator[Command]:
    for command in commands:
        yield command
        if isinstance(command, (Repeat, While, Branch)):
            for body in command.cases if isinstance(command, Branch) else [command.body]:
                yield from walk(body)


def serialize(script: Script) -> Any:
    """What JSON can hold, or None if it has Python functions."""
    shaders: dict[Shader, int] = {}

    def listed(commands: Sequence[Command]) -> list[Any]:
        return [[type(command).__name__, *fields(command)] for command in commands]

    def fields(x: Command) -> Sequence[Any]:
        if isinstance(x, Dispatch):
            return shaders.setdefault(x.shader, len(shaders)), *x[1:]
        if isinstance(x, Branch):
            return x.index, list(map(listed, x.cases))
        return (*x[:-1], listed(x.body)) if isinstance(x, (Repeat, While)) else x

    if any(isinstance(command, OnHost) for command in walk(script.commands)):
        return None
    return listed(script.commands), list(shaders), script.scratch


def deserialize(saved: Any) -> Script:
    rows, shaders, scratch = saved[0], [Shader(*fields) for fields in saved[1]], saved[2]

    def command(kind: str, *fields: Any) -> Command:
        if kind == "Dispatch":
            return Dispatch(shaders[fields[0]], *fields[1:])
        if kind == "Branch":
            return Branch(fields[0], list(map(commands, fields[1])))
        if kind in ("Repeat", "While"):
            fields = *fields[:-1], commands(fields[-1])
        return {x.__name__: x for x in (Repeat, While, Copy, Clear)}[kind](*fields)

    def commands(rows: Any) -> list[Command]:
        return [command(*row) for row in rows]

    return Script(commands(rows), scratch)

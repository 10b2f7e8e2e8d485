"""When a program gets size-generic code, and when that gives way to specialized code."""

import collections
import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence

from functrace.core.devices import Handle
from functrace.core.eager import remember
from functrace.core.program import Program
from functrace.core.types import ArrayType
from functrace.kernels.backend import Code
from functrace.kernels.fusion.group import Lowered
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import steps_with_parts
from functrace.kernels.variants import Variants

_MAX_FAMILIES = 256
# A size is hot after so many calls, or once they have taken this multiple of the time that its
# passes took, which is about twice what compiling it takes.
_HOT_CALLS, _HOT_TIME = 1000, 8
_LAUNCH_SECONDS, _BYTES_A_SECOND, _OPERATIONS_A_SECOND = 2e-6, 2e12, 2e13  # of a fast GPU


class Family:
    """The programs that one piece of Python code gives at different sizes. The first is compiled
    as it is, and the others share size-generic code."""

    def __init__(self) -> None:
        self._variants: Variants | None = None
        self._specialized: dict[Hashable, None] = {}
        self._kernels: Lowered = {}
        self._lengths: list[int] = []  # of the axes of its first program's inputs

    def next_kernels(self) -> Lowered:
        """For lowering one more plan. Those of the last whose sizes have stayed will serve it."""
        last, self._kernels = self._kernels, {}
        return collections.ChainMap(self._kernels, last)

    def variants_for(self, sizes: int, inputs: Sequence[ArrayType]) -> Variants | None:
        """None for the first program, and for sizes whose code the disk cache should have."""
        if not self._variants or sizes in self._specialized:
            return None
        pairs = zip(self._lengths, (n for type in inputs for n in type.shape))
        self._variants.luck = max(
            (math.gcd(n // math.gcd(n, m), 256) for m, n in pairs if n), default=1
        )
        return self._variants

    def note_specialized(self, sizes: int, plan: ir.Plan | None) -> None:
        """There is no `plan` if the code came from the disk cache."""
        remember(self._specialized, sizes, None)
        if plan and not self._variants:
            steps = list(steps_with_parts(plan.steps))
            kernels = dict.fromkeys(s.kernel for s in steps if isinstance(s, ir.Launch))
            self._lengths = [n for type in plan.argument_types for n in type.shape]
            self._variants = Variants(kernels, (s.outline for s in steps if type(s) is ir.Matmul))


def sizes_of(program: Program) -> int:
    """A hash of its shapes."""
    variables = [*program.inputs, *(x for e in program.equations for x in e.results)]
    return hash(tuple([x.type.shape for x in variables]))


_families: dict[Hashable, Family] = {}


def family_of(program: Program, options: Hashable) -> Family:
    """Programs are taken to be related if the same lines made the same operations. That may be
    wrong, but only speed depends on it."""
    outline = frozenset([(e.primitive, e.source) for e in program.equations])
    key = options, hash((outline, *{x.type.dtype for x in program.inputs}))
    family = _families.pop(key, None) or Family()
    if len(_families) >= _MAX_FAMILIES:
        del _families[next(iter(_families))]  # the least recently used
    _families[key] = family
    return family


def forget_families() -> None:
    _families.clear()


def queued_seconds(steps: Sequence[ir.Step]) -> float:
    """Roughly how long a GPU takes over these steps, which the host's clock does not show."""
    total = 0.0
    for step in steps:
        if bodies := ir.bodies_of(step):
            count = step.count if isinstance(step, ir.Repeat) else 1
            total += count * max(map(queued_seconds, bodies))
            continue
        work = step.kernel.work if isinstance(step, ir.Launch) else 0
        if isinstance(step, ir.Matmul):
            work = math.prod(step.batch) * step.m * step.n * step.k
        moved = sum(buffer.size for buffer in ir.buffers_of(step))
        total += max(_LAUNCH_SECONDS, moved / _BYTES_A_SECOND, work / _OPERATIONS_A_SECOND)
    return total


class WarmingCode:
    """Size-generic code that calls `specialize`, a method, once its size is hot."""

    def __init__(
        self, code: Code, pass_seconds: float, queued: float, specialize: Callable[[], None]
    ) -> None:
        """Each call counts for at least the `queued` seconds."""
        self._code, self._queued, self._specialize = code, queued, weakref.WeakMethod(specialize)
        self._calls_left, self._seconds_left = _HOT_CALLS, _HOT_TIME * pass_seconds

    @property
    def source(self) -> str:
        return self._code.source

    def run(self, handles: Sequence[Handle], /) -> None:
        if (self._calls_left <= 0 or self._seconds_left < 0) and (specialize := self._specialize()):
            specialize()  # for the next call, as this one has its handles
        start = time.perf_counter()
        self._code.run(handles)
        self._seconds_left -= max(time.perf_counter() - start, self._queued)
        self._calls_left -= 1

"""When a program gets size-generic code, and when that gives way to specialized code."""

import collections
import time
import weakref
from collections.abc import Callable, Hashable, Sequence

from functrace.core.devices import Handle
from functrace.core.eager import remember
from functrace.core.program import Program
from functrace.kernels.backend import Code
from functrace.kernels.fusion.group import Lowered
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import steps_with_parts
from functrace.kernels.variants import Variants

_MAX_FAMILIES = 256
# A size is hot after so many calls, or once they have taken this multiple of the time that its
# passes took, which is about twice what compiling it takes.
_HOT_CALLS, _HOT_TIME = 1000, 8


class Family:
    """The programs that one piece of Python code gives at different sizes. The first is compiled
    as it is, and the others share size-generic code."""

    def __init__(self) -> None:
        self._variants: Variants | None = None
        self._specialized: dict[Hashable, None] = {}
        self._kernels: Lowered = {}

    def next_kernels(self) -> Lowered:
        """For lowering one more plan. Those of the last whose sizes have stayed will serve it."""
        last, self._kernels = self._kernels, {}
        return collections.ChainMap(self._kernels, last)

    def variants_for(self, program: Program) -> Variants | None:
        """None if the program is the first, or has sizes whose code the disk cache should have."""
        return None if _sizes(program) in self._specialized else self._variants

    def note_specialized(self, program: Program, plan: ir.Plan | None) -> None:
        """There is no `plan` if the code came from the disk cache."""
        remember(self._specialized, _sizes(program), None)
        if plan and not self._variants:
            kernels = (s.kernel for s in steps_with_parts(plan.steps) if isinstance(s, ir.Launch))
            self._variants = Variants(dict.fromkeys(kernels))


def _sizes(program: Program) -> int:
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


class WarmingCode:
    """Size-generic code that calls `specialize`, a method, once its size is hot."""

    def __init__(self, code: Code, pass_seconds: float, specialize: Callable[[], None]) -> None:
        self._code, self._specialize = code, weakref.WeakMethod(specialize)
        self._calls_left, self._seconds_left = _HOT_CALLS, _HOT_TIME * pass_seconds

    @property
    def source(self) -> str:
        return self._code.source

    def run(self, handles: Sequence[Handle], /) -> None:
        if (self._calls_left <= 0 or self._seconds_left < 0) and (specialize := self._specialize()):
            specialize()  # for the next call, as this one has its handles
        start = time.perf_counter()
        self._code.run(handles)
        self._seconds_left -= time.perf_counter() - start
        self._calls_left -= 1

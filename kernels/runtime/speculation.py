"""Keeping a plan on its device although some of its branches call Python.

Such a branch is most often a check that never fails, but the host must wait for the device to see
which case to run, and so must drive every loop around it. A speculative plan always takes a case
that needs no host, and sets a flag if that was wrong. It has no effects, so the exact plan can then
run from the start.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.devices import Device, Handle
from functrace.core.locks import COMPILING
from functrace.core.settings import config
from functrace.core.tracing import trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.backend import Backend, Code, Target
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.collectives import has_collectives
from functrace.kernels.ir.loop import Loop, walk
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.ir.verify import verify_plan
from functrace.kernels.pipeline import compile_to_plan
from functrace.primitives.movement import zeros
from functrace.primitives.pointwise import like, select

_INT, _BOOL = ArrayType((), dtypes.int32), ArrayType((), dtypes.bool_)


def _has_host_call(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, ir.HostCall) for step in ir.all_steps(steps))


def _must_call_host(step: Step) -> bool:
    """Whether no choice of cases avoids a host call."""
    calls = [any(map(_must_call_host, body)) for body in ir.bodies_of(step)]
    return all(calls) if calls else isinstance(step, ir.HostCall)


def can_speculate(plan: Plan) -> bool:
    """Whether it is possible, and saves waits. Donated arguments would not survive for a rerun."""
    if plan.reuses or has_collectives(plan.steps) or any(map(_must_call_host, plan.steps)):
        return False
    waits = [s for s in ir.all_steps(plan.steps) if ir.bodies_of(s) and _has_host_call([s])]
    return len(waits) > 1


class _Speculator:
    """Once the flag is set, the values are valid but meaningless, so no unbounded loop may run."""

    def __init__(self, target: Target, flag: Buffer) -> None:
        self.target, self.flag = target, flag
        self.may_be_wrong = False

    def assign(
        self, result: Buffer, function: Callable[..., Array], *operands: tuple[Buffer, ArrayType]
    ) -> list[Step]:
        """The launch that computes `result = function(*operands)`."""
        program = trace_closed(lambda *xs: [function(*xs)], [type for _, type in operands])
        (launch,) = compile_to_plan(program, program, self.target, frozenset()).launches
        table = [*(buffer for buffer, _ in operands), result]
        return [ir.Launch(launch.kernel, [table[b.entry] for b in launch.buffers])]  # type: ignore[index]

    def zeroed(self, buffer: Buffer, type: ArrayType) -> list[Step]:
        return self.assign(buffer, functools.partial(zeros, type))

    def steps(self, steps: Sequence[Step]) -> list[Step]:
        return [new for step in steps for new in self._step(step)]

    def _step(self, step: Step) -> list[Step]:
        if isinstance(step, ir.Branch):
            return self._branch(step)
        if isinstance(step, ir.While):
            before = self._stop(step) if self.may_be_wrong else []
            body = self.steps(step.body) + (self._stop(step) if _has_host_call(step.body) else [])
            return [*before, step._replace(body=body)]
        if isinstance(step, ir.Repeat):
            self.may_be_wrong |= _has_host_call(step.body)
            return [step._replace(body=self.steps(step.body))]
        if isinstance(step, ir.Launch) and self.may_be_wrong and _is_unbounded(step):
            written = [(b, s) for b, s in zip(step.buffers, step.kernel.slots) if s.written]
            fills = [self.zeroed(b, ArrayType((slot.size,), slot.dtype))[0] for b, slot in written]
            return [ir.Branch(self.flag, [[step], fills])]
        return [step]

    def _stop(self, loop: ir.While) -> list[Step]:
        operands = (loop.flag, _BOOL), (self.flag, _INT)
        return self.assign(loop.flag, lambda going, wrong: going & (wrong == 0), *operands)

    def _branch(self, branch: ir.Branch) -> list[Step]:
        exits = [n for n, case in enumerate(branch.cases) if any(map(_must_call_host, case))]

        def noted(index: Array, wrong: Array) -> Array:
            for number in exits:
                wrong = select(index == number, like(wrong, 1), wrong)
            return wrong

        operands = (branch.index, _INT), (self.flag, _INT)
        note = self.assign(self.flag, noted, *operands) if exits else []
        self.may_be_wrong |= bool(exits)
        usual = next(case for n, case in enumerate(branch.cases) if n not in exits)
        if len(exits) == len(branch.cases) - 1:
            return note + self.steps(usual)
        cases = [self.steps(usual if n in exits else case) for n, case in enumerate(branch.cases)]
        return [*note, branch._replace(cases=cases)]


def _is_unbounded(launch: ir.Launch) -> bool:
    return any(isinstance(s, Loop) and s.is_while for s in walk(launch.kernel.statements))


def speculative_plan(plan: Plan, target: Target) -> Plan:
    """A plan with no host call, and one more result: 0 if the others are right, and otherwise 1."""
    speculator = _Speculator(target, Buffer(_INT.nbytes, plan.table_size))
    steps = speculator.zeroed(speculator.flag, _INT) + speculator.steps(plan.steps)
    quick = dataclasses.replace(plan, steps=steps, result_types=[*plan.result_types, _INT])
    if config.check_programs:
        verify_plan(quick)
    return quick


class SpeculativeCode:
    """Runs the speculative plan, and then the exact one if need be. It waits once for each call."""

    def __init__(self, plan: Plan, backend: Backend, device: Device) -> None:
        self._plan, self._backend, self._device = plan, backend, device
        self._quick = backend.compile(speculative_plan(plan, backend.target()))
        self._is_worthwhile = True
        self.source = self._quick.source

    @functools.cached_property
    def _exact(self) -> Code:
        with COMPILING:
            return self._backend.compile(self._plan)

    def run(self, handles: Sequence[Handle]) -> None:
        if self._is_worthwhile:
            flag = self._backend.pool().bin(_INT.nbytes).lease()
            self._quick.run([*handles, flag.block[0]])
            if not self._device.download(flag.block[0], _INT):
                return
        self._exact.run(handles)
        # It called Python and nothing raised, as to show progress. The next call will too.
        self._is_worthwhile = False

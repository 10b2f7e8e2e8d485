"""NCCL waits for ever for a rank that has ended or gone another way, so the hosts check first.

They compare the collectives that lie ahead: as a program starts, and at each branch and each test
of a loop that holds one. Between those points, all ranks run the same ones.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from functrace.core.devices import Handle
from functrace.kernels.backend import Code
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.collectives import has_collectives, is_collective
from functrace.kernels.ir.plan import Plan, Step


def _exchanges(steps: Sequence[Step]) -> list[Any]:
    return [step.kernel for step in ir.all_steps(steps) if is_collective(step)]  # type: ignore[union-attr]


def _outline(steps: Sequence[Step]) -> list[Any]:
    """The collectives, with the loops and branches around them."""

    def outline(step: Step) -> Any:
        if is_collective(step):
            return _exchanges([step])
        kind = step.count if isinstance(step, ir.Repeat) else type(step).__name__
        return kind, list(map(_outline, ir.bodies_of(step)))

    return [outline(step) for step in steps if has_collectives([step])]


class Agreement:
    """A check that all who take part in the collectives of `whole` will now run those of `part`."""

    def __init__(self, whole: Sequence[Step], part: Sequence[Step], where: str) -> None:
        self._routes = sorted({exchange.route for exchange in _exchanges(whole)})
        self._pattern, self._what = None, f"has no collective {where}"
        if ahead := _exchanges(part):
            first, digest = ahead[0], zlib.crc32(repr(_outline(part)).encode())
            self._pattern = first.pattern
            self._what = f"{first.dtype}{list(first.counts)}, the first of {len(ahead)} {where}"
            self._what += f" (checksum {digest:08x})"

    def require(self) -> None:
        for route in self._routes:
            route.world().require_agreement(self._pattern, self._what)


def agreements_at(step: Step) -> list[Agreement]:
    """One for each value of a branch's index or of a loop's flag."""
    if isinstance(step, ir.While):
        return [Agreement([step], part, "in a loop's next round") for part in ((), step.body)]
    cases = step.cases if isinstance(step, ir.Branch) else ()
    return [Agreement([step], case, "in its case of a branch") for case in cases]


class _AgreedCode:
    def __init__(self, code: Code, plan: Plan) -> None:
        self._code, self.source = code, code.source
        self._agreement = Agreement(plan.steps, plan.steps, "in a program")

    def run(self, handles: Sequence[Handle], /) -> None:
        self._agreement.require()
        self._code.run(handles)


def with_agreement(code: Code, plan: Plan) -> Code:
    return _AgreedCode(code, plan) if has_collectives(plan.steps) else code

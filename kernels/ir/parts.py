"""A plan that runs once for each part of a batch, as one step of another plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from functrace.kernels.ir.plan import Layout, LibraryCall, Plan, Step, all_steps, bodies_of


@dataclass(frozen=True, eq=False)
class Parts:
    """A library kernel, whose `count` runs of `plan` are independent.

    Its buffers are the entries of that plan's address table, and then its scratch memory. For each
    further part, each starts its `stride` of bytes further on.
    """

    plan: Plan
    count: int
    strides: Sequence[int]

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False


def parts_of(step: Step) -> Parts | None:
    is_call = isinstance(step, LibraryCall) and isinstance(step.kernel, Parts)
    return step.kernel if is_call else None  # type: ignore[union-attr,return-value]


def bodies_with_parts(step: Step) -> Sequence[Sequence[Step]]:
    parts = parts_of(step)
    return [parts.plan.steps] if parts else bodies_of(step)


def steps_with_parts(steps: Sequence[Step]) -> Iterator[Step]:
    """As `all_steps`, with those of each plan that runs in parts."""
    for step in all_steps(steps):
        yield step
        if parts := parts_of(step):
            yield from all_steps(parts.plan.steps)

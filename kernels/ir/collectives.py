"""Library kernels that exchange data with other devices, which run the same kernel meanwhile."""

from collections.abc import Sequence

from functrace.core.primitive import Primitive
from functrace.kernels.ir.plan import Layout, LibraryCall, Step, all_steps


class Collective:
    """A `LibraryKernel` that must run exactly once, and in order with the others of its kind."""

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False


# As `library_call`, but an effect.
collective_call = Primitive(
    "collective_call",
    lambda *operands, kernel, types: types,
    multiple_results=True,
    native=True,
    has_effects=True,
)


def is_collective(step: Step) -> bool:
    return isinstance(step, LibraryCall) and isinstance(step.kernel, Collective)


def has_collectives(steps: Sequence[Step]) -> bool:
    return any(map(is_collective, all_steps(steps)))

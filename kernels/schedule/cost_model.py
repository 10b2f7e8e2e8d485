"""The cost model that chooses schedules on every device, and by which fusion cuts a kernel.

A schedule makes demands on several resources: issuing instructions, waiting for their results,
moving data. The busiest one sets the time. Each kind of processor counts its own demands, since a
GPU's come from threads and a CPU's from vectors, and gives its prices and limits as data.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from functrace.core.dtypes import float64
from functrace.kernels.ir.scalar import INDEX, Call, Const, Node, Op


class Prices(NamedTuple):
    """What a processor pays for one value, in plain instructions or in cycles."""

    operations: Mapping[Op, int]  # any other costs 1
    calls: Mapping[str, int]
    other_calls: int
    division: int  # of integers, by one that is no constant
    # The factors for 64 bits: on a cheap operation, and on one that costs more than 4.
    wide: tuple[int, int] = (1, 1)


def price(node: Node, prices: Prices) -> int:
    if isinstance(node, Call) and node.op not in prices.operations:
        cost = prices.calls.get(node.name, prices.other_calls)
    elif node.op in (Op.QUOT, Op.REM) and not isinstance(node.operands[1], Const):
        cost = prices.division
    else:
        cost = prices.operations.get(node.op, 1)
    is_wide = node.dtype == float64 or node.dtype == INDEX and node.high >= 2**31
    return cost * prices.wide[cost > 4] if is_wide else cost


def bottleneck(times: Iterable[float], sharpness: float) -> float:
    """A smooth maximum of the resources' times, as one's work never quite hides another's."""
    return sum(x**sharpness for x in times) ** (1 / sharpness)


class Estimate(NamedTuple):
    seconds: float
    registers: int
    shared_bytes: int
    code: int  # instructions
    excess: float  # how far it goes over the tightest budget; at most 1 if it keeps to them all

    def rank(self, seconds_per_instruction: float) -> tuple[float, float]:
        """Lower is better, and any that keeps to the budgets comes before all that do not. Code
        costs its compilation, spread over a typical number of calls."""
        return max(self.excess, 1), self.seconds + self.code * seconds_per_instruction

"""What holds memory while a plan is at its fullest."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core.errors import Source
from functrace.kernels.ir.plan import Buffer, Plan, Step, bodies_of, buffers_of, uses


class Holder(NamedTuple):
    """Arrays with one purpose: an argument, the results, or what one line has computed."""

    bytes: int
    arrays: int
    name: str
    source: Source | None = None


def _live_ranges(steps: Sequence[Step], clock: Iterator[int]) -> dict[Buffer, tuple[int, int]]:
    """The first and last moment of each buffer. One that enters a loop lives to its end."""
    ranges: dict[Buffer, tuple[int, int]] = {}
    for step in steps:
        start = next(clock)
        inner: dict[Buffer, tuple[int, int]] = {}
        for body in bodies_of(step):
            inner |= _live_ranges(body, clock)
        end = next(clock)
        for buffer, span in (inner | dict.fromkeys(buffers_of(step), (start, end))).items():
            ranges[buffer] = (ranges[buffer][0], end) if buffer in ranges else span
    return ranges


def fullest_scratch(plan: Plan) -> list[Buffer]:
    """The scratch buffers that are live when they add up to the most."""
    ranges = _live_ranges(plan.steps, itertools.count())
    ranges = {buffer: span for buffer, span in ranges.items() if buffer.entry is None}
    changes: collections.Counter[int] = collections.Counter()
    for buffer, (first, last) in ranges.items():
        changes[first] += buffer.size
        changes[last + 1] -= buffer.size
    times = sorted(changes)
    _, peak = max(zip(itertools.accumulate(map(changes.__getitem__, times)), times), default=(0, 0))
    return [buffer for buffer, (first, last) in ranges.items() if first <= peak <= last]


def holders(
    plan: Plan, names: Sequence[str], makers: Sequence[tuple[Step, Source | None]]
) -> list[Holder]:
    """Largest first. `names` are the arguments', and `makers` pairs each step with its line."""
    sizes: dict[tuple[str, Source | None], list[int]] = collections.defaultdict(list)
    for name, type in zip(names, plan.argument_types, strict=True):
        whole = re.split(r"[.[]", name)[0]
        sizes["captured arrays" if " " in whole else f"argument {whole}", None].append(type.nbytes)
    sizes["constants", None] = [x.nbytes for x in plan.constants]
    results = enumerate(plan.result_types)
    sizes["results", None] = [type.nbytes for n, type in results if n not in plan.reuses]
    # The first line to write a buffer names it, as a loop's carry or an update in place does.
    lines: dict[Buffer, Source | None] = {}
    for step, source in makers:
        lines |= {b: source for b, written in uses(step) if written and not lines.get(b)}
    for buffer in fullest_scratch(plan):
        sizes["intermediate values", lines.get(buffer)].append(buffer.size)
    found = [Holder(sum(each), len(each), *key) for key, each in sizes.items() if sum(each)]
    return sorted(found, key=lambda holder: -holder.bytes)

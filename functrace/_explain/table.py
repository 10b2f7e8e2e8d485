"""A report as text."""

import linecache
import os
import textwrap
from collections.abc import Sequence

from functrace._explain.report import Link, Report, StepReport
from functrace.core.errors import Source

_MAX_LINES = 6
_WIDTH = 100


def _scaled(number: float, units: tuple[str, ...]) -> str:
    power = sum(number >= 999.5 * 1000**n for n in range(len(units) - 1))
    return f"{number / 1000**power:.3g} {units[power]}".rstrip()


def size(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def amount(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G", "T")) if count else "-"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else _scaled(seconds * 1e6, ("us", "ms", "s"))


def place_and_text(source: Source) -> tuple[str, str]:
    place = f"{os.path.basename(source.filename)}:{source.line}" + " backward" * source.backward
    return place, linecache.getline(source.filename, source.line).strip()


def why_apart(links: Sequence[Link]) -> list[str]:
    """A sentence for each reason."""
    makers: dict[str, dict[int, str]] = {}
    for link in sorted(links):
        makers.setdefault(link.reason, {}).setdefault(link.maker, f"{link.maker} ({link.array})")
    return [f"not fused with {', '.join(them.values())}: {why}" for why, them in makers.items()]


def title(report: Report, step: StepReport) -> str:
    number, case = step.within[-1] if step.within else (0, 0)
    in_branch = number and report.steps[number - 1].kind == "branch"
    return f"{f'case {case}, ' if in_branch else ''}{step.kind}: {step.summary}"


def headline(report: Report) -> str:
    count = len(report.kernels)
    time = "not run" if report.seconds is None else f"{duration(report.seconds)} a call"
    return f"{report.name} on {report.target}: {count} kernel{'s' * (count != 1)}, {time}"


def memory(report: Report) -> str:
    parts = ", ".join(f"{name} {size(count)}" for name, count in report.memory.items() if count)
    return f"peak memory {size(report.peak_bytes)}" + (f" ({parts})" if parts else "")


def _row(number: object, time: str, moved: str, operations: str, text: str) -> str:
    return f"{number:>4} {time:>8} {moved:>8} {operations:>10}  {text}"


def render(report: Report) -> str:
    rows = [headline(report), memory(report), "", _row("#", "time", "bytes", "operations", "step")]
    for step in report.steps:
        indent = "| " * len(step.within)
        figures = duration(step.seconds), size(step.bytes), amount(step.operations)
        text = textwrap.shorten(title(report, step), _WIDTH, placeholder=" ...")
        rows.append(_row(step.number, *figures, indent + text))
        notes = [": ".join(place_and_text(line))[:_WIDTH] for line in step.lines[:_MAX_LINES]]
        if len(step.lines) > _MAX_LINES:
            notes.append(f"and {len(step.lines) - _MAX_LINES} more lines")
        notes += why_apart(step.links)
        rows += [_row("", "", "", "", f"{indent}  {note}") for note in notes]
    return "\n".join(rows)

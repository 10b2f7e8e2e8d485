"""The words and units in which both forms of a report speak."""

import linecache
import os
from collections.abc import Sequence

from functrace._explain.report import Link, Report, StepReport
from functrace.core.errors import Source, cell_name


def _scaled(number: float, units: tuple[str, ...]) -> str:
    power = sum(number >= 999.5 * 1000**n for n in range(len(units) - 1))
    return f"{number / 1000**power:.3g} {units[power]}".rstrip()


def size(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def amount(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G", "T")) if count else "-"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else _scaled(seconds * 1e6, ("us", "ms", "s"))


def percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.{int(fraction < 0.0995)}f}%"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def place_and_text(source: Source) -> tuple[str, str]:
    file = cell_name(source.filename) or os.path.basename(source.filename)
    place = f"{file}:{source.line}" + " backward" * source.backward
    return place, linecache.getline(source.filename, source.line).strip()


def quoted(source: Source) -> str:
    return ": ".join(filter(None, place_and_text(source)))


def why_apart(links: Sequence[Link]) -> list[str]:
    """A sentence for each reason."""
    makers: dict[str, dict[int, str]] = {}
    for link in sorted(links):
        makers.setdefault(link.reason, {}).setdefault(link.maker, f"{link.maker} ({link.array})")
    return [f"not fused with {', '.join(them.values())}: {why}" for why, them in makers.items()]


def title(report: Report, step: StepReport) -> str:
    places = [
        f"case {case} of {number}"
        if report.steps[number - 1].kind == "branch"
        else f"loop {number}"
        for number, case in step.within
    ]
    return f"in {', '.join(places)}, " * bool(places) + f"{step.kind}: {step.summary}"


def headline(report: Report) -> str:
    count = len(report.kernels)
    time = "not run" if report.seconds is None else f"{duration(report.seconds)} a call"
    return f"{report.name} on {report.target}: {counted(count, 'kernel')}, {time}"


def overview(report: Report) -> list[str]:
    """The lines under the headline."""
    parts = ", ".join(f"{name} {size(count)}" for name, count in report.memory.items() if count)
    lines = [f"peak memory {size(report.peak_bytes)}" + (f" ({parts})" if parts else "")]
    if peaks := report.peaks:
        speeds = f"{size(int(peaks.bytes))}/s and {amount(int(peaks.operations))}FLOP/s"
        lines.append(f"{percentage(report.roofline)} of the roofline, which is {speeds}")
    return lines

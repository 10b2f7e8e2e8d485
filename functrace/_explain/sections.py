"""The tables of a report, for the text and the page alike."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from functrace._explain import collectives, totals, wording
from functrace._explain.report import Report, StepReport
from functrace._explain.wording import counted, duration, percentage, quoted, size

STEPS_TITLE = "Steps, costliest first, with repeats folded"
STEP_HEADS = "#", "share", "repeats", "time", "roofline", "bytes", "operations", "step"
_MAX_LINES = 6  # of one step in the listing


class Row(NamedTuple):
    """Figures, then a description. The notes go under that."""

    cells: Sequence[str]
    notes: Sequence[str] = ()


class Section(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Sequence[Row]


def _share_and_time(report: Report, share: float) -> tuple[str, str]:
    return percentage(share), duration(report.seconds and share * report.seconds)


def _time_title(report: Report, by: str) -> str:
    return f"{'Estimated time' if report.seconds is None else 'Time'} by {by}"


def _lines(report: Report, limit: int | None) -> Section:
    lines = totals.by_line(report.kernels)
    rows = [
        Row([*_share_and_time(report, share), percentage(back or None), quoted(source)])
        for source, share, back in lines[:limit]
    ]
    if rest := lines[len(rows) :]:
        share = sum(line.share for line in rest)
        rows.append(Row([*_share_and_time(report, share), "", counted(len(rest), "more line")]))
    if share := sum(step.share for step in report.kernels if not step.sources):
        rows.append(Row([*_share_and_time(report, share), "", "copies, which no line asks for"]))
    return Section(_time_title(report, "line"), ["share", "time", "backward", "line"], rows)


def _scopes(report: Report, limit: int | None) -> Section:
    scopes = totals.by_scope(report.kernels)
    # A scope has at least the share of any within it, so those that are kept form a tree.
    kept = sorted(scopes, key=lambda scope: (-scope.share, len(scope.path)))[:limit]
    rows = []
    for path, share, copies in (scope for scope in scopes if scope in kept):
        name = "  " * (len(path) - 1) + path[-1] + f" x{copies}" * (copies > 1)
        rows.append(Row([*_share_and_time(report, share), name]))
    if len(kept) < len(scopes):
        rows.append(Row(["", "", counted(len(scopes) - len(kept), "more scope")]))
    return Section(_time_title(report, "scope"), ["share", "time", "scope"], rows)


def _memory(report: Report, limit: int | None) -> Section:
    rows = [
        Row([size(held), str(arrays), quoted(source) if source else name])
        for held, arrays, name, source in report.holders[:limit]
    ]
    if rest := report.holders[len(rows) :]:
        held, arrays = sum(x.bytes for x in rest), sum(x.arrays for x in rest)
        rows.append(Row([size(held), str(arrays), counted(len(rest), "other")]))
    if rows and (unused := report.peak_bytes - sum(x.bytes for x in report.holders)) > 0:
        rows += [Row([size(unused), "", "gaps in the scratch"])] * (50 * unused > report.peak_bytes)
    return Section("Memory at its peak", ["bytes", "arrays", "held by"], rows)


def _collectives(report: Report, limit: int | None) -> Section:
    found, count = (
        collectives.by_line(report.transfers),
        collectives.message_count(report.transfers),
    )
    rows = [
        Row([size(sent) + " a pass" * in_while, str(arrays), kind, axes, quoted(source)])
        for kind, axes, source, in_while, sent, arrays in found[:limit]
    ]
    if rest := found[len(rows) :]:
        sent, arrays = sum(x.bytes for x in rest), sum(x.arrays for x in rest)
        rows.append(Row([size(sent), str(arrays), "", "", counted(len(rest), "other")]))
    total = f"{size(sum(x.bytes for x in found))} in {counted(count, 'collective')}"
    title = f"Each device sends {total}, which the times leave out"
    return Section(title, ["bytes", "arrays", "kind", "over", "line"], rows)


def summaries(report: Report, limit: int | None) -> list[Section]:
    """What leads a report, with at most `limit` rows each. A table with no row is left out."""
    tables = [table(report, limit) for table in (_lines, _scopes, _collectives, _memory)]
    return [table for table in tables if table.rows]


def figures(report: Report, fold: totals.Fold) -> list[str]:
    """The cells under `STEP_HEADS`, less the last. Repeats show their mean."""

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.fmean(known) if known else None

    first = fold.steps[0]
    return [
        str(first.number),
        percentage(fold.share),
        str(len(fold.steps)),
        duration(mean([step.seconds for step in fold.steps])),
        percentage(mean([step.roofline for step in fold.steps])),
        size(first.bytes),
        wording.amount(first.operations),
    ]


def steps(report: Report, limit: int | None) -> list[Section]:
    """The kernels, each with its costliest line."""
    folds, rows = totals.folded(report.kernels), []
    for fold in folds[:limit]:
        step = fold.steps[0]
        notes = [quoted(step.main_line)] if step.main_line else []
        rows.append(Row([*figures(report, fold), wording.title(report, step)], notes + step.notes))
    if rest := folds[len(rows) :]:
        share, count = sum(fold.share for fold in rest), sum(len(fold.steps) for fold in rest)
        text = "others: .as_text(None) shows all, and .listing() their order"
        rows.append(Row(["", percentage(share), str(count), "", "", "", "", text]))
    return [Section(STEPS_TITLE, STEP_HEADS, rows)] * bool(rows)


def _listed(report: Report, step: StepReport) -> Row:
    notes = list(map(quoted, step.lines[:_MAX_LINES]))
    if len(step.lines) > _MAX_LINES:
        notes.append(counted(len(step.lines) - _MAX_LINES, "more line"))
    number, share, _, *others = figures(report, totals.Fold([step], step.share))
    cells = [number, share, *others, wording.title(report, step)]
    return Row(cells, [*notes, *step.notes, *wording.why_apart(step.links)])


def listing(report: Report) -> Section:
    """Every step, loops and branches included."""
    heads = [head for head in STEP_HEADS if head != "repeats"]
    return Section("Steps, in order", heads, [_listed(report, step) for step in report.steps])

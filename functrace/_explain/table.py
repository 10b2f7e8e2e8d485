"""A report as text."""

from functrace._explain import wording
from functrace._explain.report import Report
from functrace._explain.sections import Section

_WIDTH = 100


def _clipped(text: str) -> str:
    return text if len(text) <= _WIDTH else text[: _WIDTH - 4] + " ..."


def _table(section: Section) -> list[str]:
    rows = [section.heads, *(row.cells for row in section.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)][:-1]
    indent = " " * sum(width + 2 for width in widths)
    lines = ["", section.title]
    for cells, notes in zip(rows, [(), *(row.notes for row in section.rows)]):
        figures = "".join(f"{cell:>{width}}  " for cell, width in zip(cells, widths))
        lines.append(figures + _clipped(cells[-1]))
        lines += [f"{indent}  {_clipped(note)}" for note in notes]
    return lines


def render(report: Report, sections: list[Section]) -> str:
    tables = [line for section in sections for line in _table(section)]
    return "\n".join([wording.headline(report), *wording.overview(report), *tables])

"""A report as HTML that needs no script and no other file. All text from outside is escaped."""

import uuid
from collections.abc import Iterable, Sequence
from html import escape

from functrace._explain import graph, sections, totals, wording
from functrace._explain.report import Report, StepReport
from functrace._explain.sections import Section

_MAX_DRAWN = 150  # kernels: a larger graph cannot be read
_MAX_ROWS = 12

# Every rule is under one class, so that none reaches the rest of a notebook.
_STYLE = """
.functrace { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1160px; margin: auto; padding: 16px }
.functrace h1 { font-size: 20px; margin: 0; overflow-wrap: anywhere }
.functrace h2 { font-size: 15px; margin: 20px 0 6px }
.functrace p { margin: 2px 0 }
.functrace .quiet { color: #5d6878; fill: #5d6878 }
.functrace .graph { max-height: 70vh; overflow: auto; border: 1px solid #d5dbe3;
  text-align: center }
.functrace svg { max-width: 100%; font-size: 11px }
.functrace rect { fill: #e6effc; stroke: #4a78c2 }
.functrace .product rect { fill: #fdf0dc; stroke: #c4862a }
.functrace .library rect, .functrace .routine rect { fill: #e7f5e9; stroke: #4b965a }
.functrace .argument rect { fill: #f4f5f7; stroke: #aab2bd }
.functrace .argument text { text-anchor: middle }
.functrace .edge { fill: none; stroke: #7d8896; stroke-width: 1.3 }
.functrace .far { stroke: #c3cad4 }
.functrace .edge:hover { stroke: #d2452e; stroke-width: 3 }
.functrace table { border-collapse: collapse; width: 100%; table-layout: fixed }
.functrace th, .functrace td { padding: 6px 8px; border-top: 1px solid #d5dbe3; text-align: right;
  vertical-align: top; background: #fff; font-variant-numeric: tabular-nums }
.functrace th { width: 80px }
.functrace td code { white-space: pre-wrap }
.functrace summary h2 { display: inline-block }
.functrace th:last-child, .functrace td:last-child { width: auto; text-align: left;
  overflow-wrap: anywhere }
.functrace tr:has(:target) td { background: #fff8d8 }
.functrace .bar { height: 4px; margin: 2px 0 0 auto; background: #d2452e }
.functrace .apart { color: #8a5a10 }
.functrace summary { cursor: pointer; color: #2d5fb0 }
.functrace code, .functrace pre { font: 12px/1.4 ui-monospace, monospace }
.functrace pre { background: #f4f5f7; padding: 8px; max-height: 420px; overflow: auto }
"""


def _details(report: Report, step: StepReport) -> str:
    parts = [f"<p><b>{escape(wording.title(report, step))}</b></p>"]
    for place, text in map(wording.place_and_text, step.lines):
        parts.append(
            f'<p><span class="quiet">{escape(place)}</span> <code>{escape(text)}</code></p>'
        )
    for verb, names in ("reads", step.arguments), ("writes", step.results):
        parts += [f'<p class="quiet">{verb} {escape(", ".join(names))}</p>'] * bool(names)
    parts += [f'<p class="quiet">{escape(note)}</p>' for note in step.notes]
    for reason in wording.why_apart(step.links):
        parts.append(f'<p class="apart">{escape(reason)}</p>')
    for name, text in ("loops", step.loops), ("generated code", step.code):
        if text:
            parts.append(f"<details><summary>{name}</summary><pre>{escape(text)}</pre></details>")
    return "\n".join(parts)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = ["<tr>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    lines += ["<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows]
    return "\n".join(["<table>", *lines, "</table>"])


def _section(section: Section) -> str:
    rows = [
        [*map(escape, cells[:-1]), f"<code>{escape(chr(10).join([cells[-1], *notes]))}</code>"]
        for cells, notes in section.rows
    ]
    return f"<h2>{escape(section.title)}</h2>" + _table(section.heads, rows)


def _step_row(report: Report, fold: totals.Fold, anchor: str | None) -> list[str]:
    targets = "".join(f'<a id="{anchor}{step.number}"></a>' for step in fold.steps if anchor)
    number, share, *others = sections.figures(report, fold)
    bar = f'<div class="bar" style="width: {100 * fold.share:.0f}%"></div>'
    return [targets + number, share + bar, *others, _details(report, fold.steps[0])]


def fragment(report: Report, is_open: bool = False) -> str:
    """The graph and the steps start folded away, unless `is_open`."""
    is_drawn = len(report.kernels) <= _MAX_DRAWN
    anchor = f"step-{uuid.uuid4().hex[:6]}-"  # a notebook may hold several reports
    rows = [
        _step_row(report, f, anchor if is_drawn else None) for f in totals.folded(report.kernels)
    ]
    details = f"<details{' open' * is_open}><summary><h2>{{}}</h2></summary>{{}}</details>".format
    parts = [
        f'<div class="functrace"><style>{_STYLE}</style>',
        f"<h1>{escape(wording.headline(report))}</h1>",
        *(f'<p class="quiet">{line}</p>' for line in wording.overview(report)),
        *map(_section, sections.summaries(report, _MAX_ROWS)),
        details(sections.STEPS_TITLE, _table(sections.STEP_HEADS, rows)),
    ]
    if is_drawn:
        parts.append(details("Graph", f'<div class="graph">{graph.svg(report, anchor)}</div>'))
    return "\n".join([*parts, "</div>"])


def document(report: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(report.name)}: functrace.explain</title></head>\n"
        f"<body>{fragment(report, is_open=True)}</body></html>\n"
    )

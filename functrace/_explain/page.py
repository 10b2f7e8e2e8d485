"""A report as HTML that needs no script and no other file. All text from outside is escaped."""

import uuid
from html import escape

from functrace._explain import graph, table
from functrace._explain.report import Report, StepReport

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
.functrace th { width: 84px }
.functrace th:first-child { width: 28px }
.functrace th:last-child, .functrace td:last-child { width: auto; text-align: left;
  overflow-wrap: anywhere }
.functrace tr:target td { background: #fff8d8 }
.functrace .bar { height: 4px; margin: 2px 0 0 auto; background: #d2452e }
.functrace .inside { border-left: 3px solid #d5dbe3; padding-left: 12px }
.functrace .apart { color: #8a5a10 }
.functrace summary { cursor: pointer; color: #2d5fb0 }
.functrace code, .functrace pre { font: 12px/1.4 ui-monospace, monospace }
.functrace pre { background: #f4f5f7; padding: 8px; max-height: 420px; overflow: auto }
"""


def _details(report: Report, step: StepReport) -> str:
    parts = [f"<p><b>{escape(table.title(report, step))}</b></p>"]
    for place, text in map(table.place_and_text, step.lines):
        parts.append(
            f'<p><span class="quiet">{escape(place)}</span> <code>{escape(text)}</code></p>'
        )
    for verb, names in ("reads", step.arguments), ("writes", step.results):
        parts += [f'<p class="quiet">{verb} {escape(", ".join(names))}</p>'] * bool(names)
    for reason in table.why_apart(step.links):
        parts.append(f'<p class="apart">{escape(reason)}</p>')
    for name, text in ("loops", step.loops), ("generated code", step.code):
        if text:
            parts.append(f"<details><summary>{name}</summary><pre>{escape(text)}</pre></details>")
    depth = len(step.within)
    return '<div class="inside">' * depth + "\n".join(parts) + "</div>" * depth


def _row(report: Report, step: StepReport, anchor: str, longest: float) -> str:
    bar = f'<div class="bar" style="width: {100 * (step.seconds or 0) / longest:.0f}%"></div>'
    figures = (
        table.duration(step.seconds) + bar,
        table.size(step.bytes),
        table.amount(step.operations),
    )
    cells = "".join(f"<td>{cell}</td>" for cell in (step.number, *figures, _details(report, step)))
    return f'<tr id="{anchor}{step.number}">{cells}</tr>'


def fragment(report: Report) -> str:
    anchor = f"step-{uuid.uuid4().hex[:6]}-"  # a notebook may hold several reports
    longest = max((step.seconds or 0 for step in report.steps), default=0) or 1
    heads = "".join(f"<th>{name}</th>" for name in ("#", "time", "bytes", "operations", "step"))
    return "\n".join(
        [
            f'<div class="functrace"><style>{_STYLE}</style>',
            f"<h1>{escape(table.headline(report))}</h1>",
            f'<p class="quiet">{table.memory(report)}</p>',
            f'<h2>Graph</h2><div class="graph">{graph.svg(report, anchor)}</div>',
            '<h2>Steps</h2><p class="quiet">Each is timed alone. In a loop, it is one pass.</p>',
            f"<table><tr>{heads}</tr>",
            *(_row(report, step, anchor, longest) for step in report.steps),
            "</table></div>",
        ]
    )


def document(report: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(report.name)}: functrace.explain</title></head>\n"
        f"<body>{fragment(report)}</body></html>\n"
    )

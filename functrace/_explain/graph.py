"""The flow of arrays between a report's kernels, as SVG. It runs downwards, in rows."""

import collections
import statistics
from dataclasses import dataclass, field
from html import escape

from functrace._explain import wording
from functrace._explain.report import Report, StepReport

_WIDTH, _HEIGHT, _ACROSS, _DOWN, _MARGIN = 168, 44, 180, 76, 8
_MAX_COLUMNS = 6
_MAX_ARGUMENTS = 24  # any more would hide the kernels
_CHARACTERS = 25


@dataclass(eq=False)
class _Node:
    step: StepReport | None  # or else it is an argument
    label: str
    sources: dict["_Node", str] = field(default_factory=dict)  # and the tooltip of each edge
    row: int = 0
    column: float = 0

    @property
    def x(self) -> float:
        return _MARGIN + self.column * _ACROSS

    @property
    def y(self) -> float:
        return _MARGIN + self.row * _DOWN


def _nodes(report: Report) -> list[_Node]:
    """Each comes after its sources."""
    names = dict.fromkeys(name for step in report.kernels for name in step.arguments)
    arguments = {name: _Node(None, name) for name in names if len(names) <= _MAX_ARGUMENTS}
    kernels: dict[int, _Node] = {}
    for step in report.kernels:
        sources = {arguments[name]: name for name in step.arguments if arguments}
        sources |= {kernels[link.maker]: wording.why_apart([link])[0] for link in step.links}
        kernels[step.number] = _Node(step, f"{step.number}  {step.summary}", sources)
    return [*arguments.values(), *kernels.values()]


def _arrange(nodes: list[_Node]) -> tuple[int, int]:
    """Place the nodes, and return the number of columns and of rows."""
    readers = collections.defaultdict(list)
    for node in nodes:
        node.row = 1 + max((source.row for source in node.sources), default=-1)
        for source in node.sources:
            readers[source].append(node)
    for node in reversed(nodes):  # just above its first reader, to keep the edges short
        node.row = min((reader.row - 1 for reader in readers[node]), default=node.row)
    levels = collections.defaultdict(list)
    for node in nodes:
        levels[node.row].append(node)
    columns, rows = min(_MAX_COLUMNS, max(map(len, levels.values()), default=1)), 0
    for _, level in sorted(levels.items()):
        level.sort(key=lambda node: statistics.fmean([s.column for s in node.sources] or [columns]))
        for start in range(0, len(level), columns):
            row = level[start : start + columns]
            for place, node in enumerate(row):
                node.row, node.column = rows, place + (columns - len(row)) / 2
            rows += 1
    return columns, rows


def _edge(source: _Node, node: _Node, tooltip: str) -> str:
    x0, y0, x1, y1 = source.x + _WIDTH / 2, source.y + _HEIGHT, node.x + _WIDTH / 2, node.y
    bend = (_DOWN - _HEIGHT) / 1.5
    if node.row == source.row + 1:
        curve = f"C{x0} {y0 + bend} {x1} {y1 - bend} {x1} {y1}"
    else:  # it leaves and arrives off centre, and bows outwards, to clear the rows between
        x0, x1, bow = x0 + _WIDTH / 3, x1 + _WIDTH / 3, _WIDTH / 2
        curve = f"C{x0 + bow} {y0 + bend} {x1 + bow} {y1 - bend} {x1} {y1}"
    kind = "edge" if node.row == source.row + 1 else "edge far"
    return f'<path class="{kind}" d="M{x0} {y0}{curve}"><title>{escape(tooltip)}</title></path>'


def _clipped(text: str) -> str:
    return escape(text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…")


def _box(node: _Node, anchor: str) -> str:
    step, x, y = node.step, node.x, node.y
    if step is None:
        return (
            f'<g class="argument"><title>{escape(node.label)}</title>'
            f'<rect x="{x}" y="{y + _HEIGHT - 24}" width="{_WIDTH}" height="24" rx="12"/>'
            f'<text x="{x + _WIDTH / 2}" y="{y + _HEIGHT - 8}">{_clipped(node.label)}</text></g>'
        )
    facts = [wording.size(step.bytes) if step.seconds is None else wording.duration(step.seconds)]
    facts += [f"inside {step.within[-1][0]}"] if step.within else []
    facts += [f"→ {step.results[0]}"] if step.results else []
    return (
        f'<a href="#{anchor}{step.number}"><g class="{step.kind}">'
        f"<title>{escape(node.label)}</title>"
        f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="5"/>'
        f'<text x="{x + 8}" y="{y + 18}">{_clipped(node.label)}</text>'
        f'<text class="quiet" x="{x + 8}" y="{y + 35}">{_clipped(" · ".join(facts))}</text></g></a>'
    )


def svg(report: Report, anchor: str) -> str:
    """A kernel links to the element whose id is `anchor` and its number."""
    nodes = _nodes(report)
    columns, rows = _arrange(nodes)
    width, height = (
        columns * _ACROSS + _WIDTH // 4,
        max(rows - 1, 0) * _DOWN + _HEIGHT + 2 * _MARGIN,
    )
    edges = [_edge(source, node, tip) for node in nodes for source, tip in node.sources.items()]
    boxes = [_box(node, anchor) for node in nodes]
    size = f'width="{width}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg {size} role="img" aria-label="The graph">', *edges, *boxes, "</svg>"])

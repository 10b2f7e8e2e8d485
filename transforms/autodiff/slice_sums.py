"""The cotangent of an array that many slices read, as `x[i]` in a Python loop does.

Each slice's transpose pads to the whole array, so the sum of n of them takes n**2 time. Slices that
lie side by side are concatenated first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core.array import Array
from functrace.primitives.movement import Axes, concatenated, replaced, zeros

MIN_JOINED_SLICES = 16  # a few padded arrays are summed as quickly, and fuse better


class Piece(NamedTuple):
    """The cotangent of the slice with these starts and steps."""

    value: Array
    starts: Axes
    steps: Axes


def _runs(pieces: Sequence[Piece], axis: int) -> list[list[Piece]]:
    """The pieces in lists that ascend along `axis` without overlap."""
    runs: list[list[Piece]] = []
    end = lambda run: run[-1].starts[axis] + run[-1].value.shape[axis]
    for piece in sorted(pieces, key=lambda piece: piece.starts[axis]):
        run = next((run for run in runs if end(run) <= piece.starts[axis]), None)
        if run is None:
            runs.append(run := [])
        run.append(piece)
    return runs


def _with_gaps(run: Sequence[Piece], axis: int) -> Iterator[Array]:
    end = run[0].starts[axis]
    for value, starts, _ in run:
        if gap := starts[axis] - end:
            yield zeros(value.type.with_shape(replaced(value.shape, axis, gap)))
        yield value
        end = starts[axis] + value.shape[axis]


def joined(pieces: Sequence[Piece]) -> Sequence[Piece]:
    """Fewer pieces with the same sum."""
    for axis in reversed(range(len(pieces[0].starts))):
        lines: dict[object, list[Piece]] = {}
        for number, piece in enumerate(pieces):
            value, starts, steps = piece
            line = replaced(value.shape, axis), replaced(starts, axis), steps
            lines.setdefault(line if steps[axis] == 1 else number, []).append(piece)
        pieces = [
            run[0]._replace(value=concatenated(list(_with_gaps(run, axis)), axis))
            for line in lines.values()
            for run in _runs(line, axis)
        ]
    return pieces

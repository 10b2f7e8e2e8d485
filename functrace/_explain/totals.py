"""A report's steps added up: by line, by scope, and with repeated steps folded into one."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from functrace._explain.report import StepReport
from functrace.core.errors import Source


class Line(NamedTuple):
    """The share of a call's time that one line takes, and the part of it in the backward pass."""

    source: Source
    share: float
    backward: float


class Scope(NamedTuple):
    """Nested `named_scope`s. Names that differ only in their numbers are one, with a `*`."""

    path: tuple[str, ...]
    share: float
    copies: int


class Fold(NamedTuple):
    """Steps that do the same work for the same lines, as those of repeated layers do."""

    steps: list[StepReport]
    share: float


def by_line(steps: Sequence[StepReport]) -> list[Line]:
    """Costliest first."""
    shares: dict[Source, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for step in steps:
        for source, part in step.sources.items():
            shares[Source(source.filename, source.line)][source.backward] += step.share * part
    lines = [Line(source, forward + back, back) for source, (forward, back) in shares.items()]
    return sorted(lines, key=lambda line: -line.share)


def by_scope(steps: Sequence[StepReport]) -> list[Scope]:
    """Each scope comes before those within it, and counts them. Siblings go costliest first."""
    shares: dict[tuple[str, ...], float] = collections.defaultdict(float)
    spellings: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
    for step in steps:
        for source, part in step.sources.items():
            path: tuple[str, ...] = ()
            for name in map(str, source.scopes):
                path += (re.sub(r"\d+", "*", name),)
                shares[path] += step.share * part
                spellings[path].add(name)

    def scope(path: tuple[str, ...]) -> Scope:
        each = [spellings[path[: n + 1]] for n in range(len(path))]
        shown = tuple(min(names) if len(names) == 1 else name for names, name in zip(each, path))
        return Scope(shown, shares[path], len(each[-1]))

    rank = lambda path: [(-shares[path[: n + 1]], path[n]) for n in range(len(path))]
    return list(map(scope, sorted(shares, key=rank)))


def folded(steps: Sequence[StepReport]) -> list[Fold]:
    """Costliest first."""
    alike = collections.defaultdict(list)
    for step in steps:
        work = step.kind, step.summary, step.bytes, step.operations
        alike[*work, len(step.within), *step.lines].append(step)
    folds = [Fold(each, sum(step.share for step in each)) for each in alike.values()]
    return sorted(folds, key=lambda fold: -fold.share)

"""Attention and its derivatives from simpler primitives, one block of scores at a time.

Memory is linear in the lengths, and blocks that lie outside the window are never visited.
`attention.py` says what the operands are.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.core.tracing import trace
from functrace.core.types import ArrayType, ceil_div
from functrace.primitives.calls import checkpoint_call
from functrace.primitives.control import scan
from functrace.primitives.elementary import exp, log
from functrace.primitives.indexed import gather, put_row
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    full,
    padded,
    permuted,
    positions,
    reshaped,
    slice_,
    swap_last,
)
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, maximum
from functrace.primitives.reductions import reduced, sum_over, sum_to_shape

Named = Mapping[str, Array]

_BLOCK_SCORES = 1 << 22  # over all heads, unless that would make a block's side too short
_MIN_EDGE = 128
_PER_KEY = ("key", "value", "d_key", "d_value")
PER_SCORE = ("bias", "mask", "d_bias")


class Options(NamedTuple):
    """Query t sees key s only if t - left <= s <= t + right. None sets no bound."""

    scale: float
    left: int | None
    right: int | None
    precision: str  # as for matmul
    block: int | None = None  # the side of the decomposition's blocks; kernels choose their own


def row_terms(output: Array, d_output: Array, d_logsum: Array | None) -> Array:
    """The [B, N, T] terms in: a score's cotangent = weight * (weight's cotangent - term)."""
    wide = dtypes.widened(output.dtype)
    terms = permuted(sum_over(converted(output, wide) * converted(d_output, wide), [3]), (0, 2, 1))
    return terms if d_logsum is None else terms - d_logsum


def _even_edge(length: int, longest: int) -> int:
    return ceil_div(length, ceil_div(length, longest)) if length else 1


class _Blocks:
    """Cuts arrays of shape [B, heads, rows, columns] into blocks, and loops over those."""

    def __init__(self, options: Options, given: Named) -> None:
        self.options, self.dtype = options, dtypes.widened(given["query"].dtype)
        batch, self.queries, heads, _ = given["query"].shape
        _, self.keys, self.key_heads, _ = given["key"].shape
        room = max(_BLOCK_SCORES // max(batch * heads, 1), _MIN_EDGE**2)
        tallest = max(math.isqrt(room), room // max(self.keys, 1))
        self.height = _even_edge(self.queries, options.block or tallest)
        self.width = _even_edge(self.keys, options.block or room // self.height)
        self.inputs = {name: self._heads_first(name, x) for name, x in given.items()}

    def _heads_first(self, name: str, x: Array) -> Array:
        if x.ndim < 4:
            return reshaped(x, x.shape + (1,) * (4 - x.ndim))
        x = x if name == "mask" else converted(x, self.dtype)
        return x if name in PER_SCORE else permuted(x, (0, 2, 1, 3))

    def _cuts(self, name: str, x: Array) -> tuple[str | None, str | None]:
        """The kind of position along the rows and along the columns, where they are cut."""
        if name in PER_SCORE:
            return "query" if x.shape[2] > 1 else None, "key" if x.shape[3] > 1 else None
        return None if name == "lengths" else "key" if name in _PER_KEY else "query", None

    def _grid(self, name: str, x: Array) -> list[int]:
        """The count and side of the blocks down the rows, then those across the columns."""
        edges = {"query": self.height, "key": self.width}
        grid = []
        for cut, length in zip(self._cuts(name, x), x.shape[2:]):
            grid += [ceil_div(length, edges[cut]), edges[cut]] if cut else [1, length]
        return grid

    def _cut(self, name: str, x: Array) -> Array:
        down, height, across, width = self._grid(name, x)
        batch, heads, rows, columns = x.shape
        extra = (0, 0, down * height - rows, across * width - columns)
        x = padded(x, [(0, count, 0) for count in extra])
        x = permuted(reshaped(x, (batch, heads, down, height, across, width)), (2, 4, 0, 1, 3, 5))
        return reshaped(x, (down * across, batch, heads, height, width))

    def _joined(self, name: str, blocks: Array, like: Array) -> Array:
        down, height, across, width = self._grid(name, like)
        x = permuted(reshaped(blocks, (down, across, *blocks.shape[1:])), (2, 3, 0, 4, 1, 5))
        x = reshaped(x, (*like.shape[:2], down * height, across * width))
        return slice_(x, starts=(0,) * 4, steps=(1,) * 4, shape=like.shape)

    def _number(self, name: str, x: Array, place: Named) -> Array:
        row, column = (place[c] if c else full((), 0, dtypes.int32) for c in self._cuts(name, x))
        return row * self._grid(name, x)[2] + column

    def _visited(self) -> tuple[np.ndarray, ...]:
        """The row and column numbers of the blocks that the window meets."""
        top, first = np.ogrid[: self.queries : self.height, : self.keys : self.width]
        met = np.ones((top.size, first.size), bool)
        if self.options.left is not None:
            met &= first + self.width > top - self.options.left
        if self.options.right is not None:
            met &= first < top + self.height + self.options.right
        return np.nonzero(met)

    def fold(self, step: Callable[[Named, Array], Named], totals: Named) -> Named:
        """`step(blocks, scores)` gets blocks of the inputs and `totals`, and renews the latter."""
        arrays = {**self.inputs, **totals}
        places = self._visited()
        if not places[0].size:
            return totals
        if (self.height, self.width) == (self.queries, self.keys):
            return step(arrays, self._scores(arrays, 0, 0))
        inputs = {name: self._cut(name, x) for name, x in self.inputs.items()}
        carries = [self._cut(name, x) for name, x in totals.items()]

        def visit(*values: Array) -> list[Array]:
            *carried, row, column = values
            place, cut = {"query": row, "key": column}, inputs | dict(zip(totals, carried))
            numbers = {name: self._number(name, x, place) for name, x in arrays.items()}
            blocks = {name: gather(x, numbers[name]) for name, x in cut.items()}

            def renewed() -> list[Array]:
                new = step(blocks, self._scores(blocks, row * self.height, column * self.width))
                return [new[name] for name in totals]

            # Reverse mode would otherwise keep the scores of every block.
            body, read = trace(renewed, [])
            new = checkpoint_call(*read, body=body, policy=None, prevent_cse=False)
            return [put_row(cut[name], x, numbers[name]) for name, x in zip(totals, new)]

        body, fixed = trace(visit, [x.type for x in carries] + [ArrayType((), dtypes.int32)] * 2)
        operands = [*fixed, *carries, *(from_numpy(x, dtypes.int32) for x in places)]
        counts = {"fixed": len(fixed), "carries": len(carries), "length": places[0].size}
        results = scan(*operands, body=body, reverse=False, **counts)
        return {name: self._joined(name, x, totals[name]) for name, x in zip(totals, results)}

    def _scores(self, blocks: Named, top: Array | int, first: Array | int) -> Array:
        """One block's scores, with -inf for those that are hidden."""
        scores = self.product(blocks["query"], swap_last(blocks["key"])) * self.options.scale
        if "bias" in blocks:
            scores = scores + blocks["bias"]
        row, column = positions((self.height, 1), 0) + top, positions((self.width,), 0) + first
        seen = [blocks["mask"]] if "mask" in blocks else []
        if "lengths" in blocks:
            seen.append(column < blocks["lengths"])
        if self.options.left is not None:
            seen.append(column >= row - self.options.left)
        if self.options.right is not None:
            seen.append(column <= row + self.options.right)
        if self.queries % self.height:
            seen.append(row < self.queries)
        if self.keys % self.width:
            seen.append(column < self.keys)
        return where(functools.reduce(operator.and_, seen), scores, -math.inf) if seen else scores

    def _grouped(self, x: Array) -> Array:
        """The rows of all the heads that share a key head, as one matrix."""
        batch, heads, rows, columns = x.shape
        return reshaped(x, (batch, self.key_heads, heads // self.key_heads * rows, columns))

    def product(self, per_query: Array, per_key: Array) -> Array:
        result = matmul(self._grouped(per_query), per_key, precision=self.options.precision)
        return reshaped(result, (*per_query.shape[:3], per_key.shape[3]))

    def over_queries(self, per_score: Array, per_query: Array) -> Array:
        a, b = swap_last(self._grouped(per_score)), self._grouped(per_query)
        return matmul(a, b, precision=self.options.precision)

    def filled(self, like: str, value: float = 0, columns: int | None = None) -> Array:
        shape = self.inputs[like].shape
        return full(shape if columns is None else (*shape[:3], columns), value, self.dtype)


def _per_row(scores: Array, op: str) -> Array:
    return reshaped(reduced(scores, op, [3]), (*scores.shape[:3], 1))


def _finite_shift(peak: Array) -> Array:
    return where(peak == -math.inf, 0, peak)


def _weights(blocks: Named, scores: Array) -> Array:
    return exp(scores - blocks["shift"] - blocks["logsum"])


def _heads_last(x: Array, like: Array) -> Array:
    return converted(permuted(x, (0, 2, 1, 3)), like.dtype)


def forward(options: Options, **given: Array) -> list[Array]:
    """A running softmax: what has been summed is rescaled whenever a row's peak rises."""
    cut = _Blocks(options, given)

    def step(blocks: Named, scores: Array) -> Named:
        peak = maximum(blocks["peak"], _per_row(scores, "max"))
        shift = _finite_shift(peak)
        weights, kept = exp(scores - shift), exp(blocks["peak"] - shift)
        return {
            "peak": peak,
            "sum": blocks["sum"] * kept + _per_row(weights, "add"),
            "output": blocks["output"] * kept + cut.product(weights, blocks["value"]),
        }

    start = {"peak": cut.filled("query", -math.inf, 1), "sum": cut.filled("query", 0, 1)}
    totals = cut.fold(step, start | {"output": cut.filled("query")})
    divisor = where(totals["sum"] == 0, math.inf, totals["sum"])
    statistics = [reshaped(x, x.shape[:3]) for x in (_finite_shift(totals["peak"]), log(divisor))]
    return [_heads_last(totals["output"] / divisor, given["query"]), *statistics]


def tangent(options: Options, *, output: Array, **given: Array) -> list[Array]:
    cut = _Blocks(options, given)

    def step(blocks: Named, scores: Array) -> Named:
        weights, d_output, d_logsum = _weights(blocks, scores), blocks["mean"], blocks["d_logsum"]
        changes = [
            cut.product(blocks[a], swap_last(blocks[b])) * options.scale
            for a, b in [("d_query", "key"), ("query", "d_key")]
            if a in blocks and b in blocks
        ]
        changes += [blocks["d_bias"]] if "d_bias" in blocks else []
        if changes:
            weighted = weights * functools.reduce(operator.add, changes)
            d_output = d_output + cut.product(weighted, blocks["value"])
            d_logsum = d_logsum + _per_row(weighted, "add")
        direct = blocks["direct"]
        if "d_value" in blocks:
            direct = direct + cut.product(weights, blocks["d_value"])
        return {"mean": d_output, "d_logsum": d_logsum, "direct": direct}

    # The values' share is kept apart: the scores' may be huge, and cancel where one weight is 1.
    starts = {"mean": "query", "d_logsum": "logsum", "direct": "query"}
    totals = cut.fold(step, {name: cut.filled(like) for name, like in starts.items()})
    wide = permuted(converted(output, cut.dtype), (0, 2, 1, 3))
    d_output = _heads_last(totals["mean"] - totals["d_logsum"] * wide + totals["direct"], output)
    return [d_output, reshaped(totals["d_logsum"], given["logsum"].shape)]


def backward(
    options: Options,
    *,
    bias_gradient: bool,
    output: Array,
    d_logsum: Array | None = None,
    **given: Array,
) -> list[Array]:
    cut = _Blocks(options, given | {"terms": row_terms(output, given["d_output"], d_logsum)})

    def step(blocks: Named, scores: Array) -> Named:
        weights = _weights(blocks, scores)
        d_weights = cut.product(blocks["d_output"], swap_last(blocks["value"]))
        d_scores = weights * (d_weights - blocks["terms"])
        parts = {
            "d_query": cut.product(d_scores, blocks["key"]) * options.scale,
            "d_key": cut.over_queries(d_scores, blocks["query"]) * options.scale,
            "d_value": cut.over_queries(weights, blocks["d_output"]),
        }
        if bias_gradient:
            parts["d_bias"] = sum_to_shape(d_scores, blocks["bias"].shape)
        return {name: blocks[name] + part for name, part in parts.items()}

    names = ["query", "key", "value"] + ["bias"] * bias_gradient
    totals = cut.fold(step, {f"d_{name}": cut.filled(name) for name in names})
    results = [_heads_last(totals[f"d_{name}"], output) for name in names[:3]]
    return results + ([converted(totals["d_bias"], given["bias"].dtype)] if bias_gradient else [])

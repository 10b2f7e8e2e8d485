"""Collectives in which members send slices whose lengths are known only at run time."""

from typing import Any

from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import ShapeError, located
from functrace.lax._collectives import IndexGroups, all_gather, all_to_all
from functrace.numpy import arange, where

__all__ = ["ragged_all_to_all"]


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Any,
    axis_index_groups: IndexGroups = None,
) -> Array:
    """`output`, with some of its rows replaced by rows of the members' `operand`s.

    The four vectors of integers have equally many entries for each member, in order. Entry i sends
    that member `send_sizes[i]` rows from `input_offsets[i]`, to land at its `output_offsets[i]`.
    `recv_sizes` has the lengths of the slices that arrive.

    Messages have fixed sizes, so every member receives each whole `operand`.
    """
    operand, output = as_array(operand), as_array(output)
    vectors = [as_array(x) for x in (input_offsets, send_sizes, output_offsets, recv_sizes)]
    if any(x.ndim != 1 or x.shape != vectors[0].shape or x.dtype.kind not in "iu" for x in vectors):
        problem = "ragged_all_to_all's offsets and sizes must be integer vectors of one length"
        raise ShapeError(located(f"{problem}, not {[x.type for x in vectors]}."))
    if not output.ndim or operand.ndim != output.ndim or operand.shape[1:] != output.shape[1:]:
        raise ShapeError(located(f"{operand.type} and {output.type} must have rows of one shape."))
    if operand.dtype != output.dtype:
        raise TypeError(located(f"{operand.type} and {output.type} must have one element type."))
    members = {"axis_name": axis_name, "axis_index_groups": axis_index_groups}
    every = all_gather(operand, **members)
    sources, lengths, starts = all_to_all(
        [x.astype("int32") for x in vectors[:3]], split_axis=0, concat_axis=0, tiled=True, **members
    )
    rows = arange(len(output), dtype="int32")
    covers = (starts <= rows[:, None]) & (rows[:, None] < starts + lengths)
    entry = covers.argmax(1)
    arrived = every[entry // (len(starts) // len(every)), sources[entry] + rows - starts[entry]]
    return where(covers.any(1).reshape(-1, *[1] * (output.ndim - 1)), arrived, output)

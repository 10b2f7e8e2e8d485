"""Finds the rows that a kernel gathers or scatters, which no processor can foresee by itself."""

from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Store, walk
from functrace.kernels.ir.scalar import Index, Load, LoopVar, Op, reachable
from functrace.kernels.ir.sizes import varies

_MIN_TABLE_BYTES = 512 << 10  # a smaller one stays in a core's own cache
_MIN_ROW_BYTES, _MAX_ROW_BYTES = 64, 1024  # further on, the processor sees a stream
_MIN_ROWS = 256


class Row(NamedTuple):
    """`nbytes` of a slot from `start` on, which depends on the first grid variable alone."""

    slot: int
    start: Index
    nbytes: int


def indexed_rows(kernel: Kernel) -> list[Row]:
    first, rows = kernel.grid[:1], {}
    if not first or varies(first[0].extent) or first[0].extent < _MIN_ROWS:
        return []
    for s in walk(kernel.statements):
        if not isinstance(s, (Load, Store)):
            continue
        (dtype, size, _), affine = kernel.slots[s.slot], s.index.affine
        outer = tuple(term for term in affine.terms if term[0].free <= {*first})
        inner = Index(affine.constant, tuple(term for term in affine.terms if term not in outer))
        if all(isinstance(atom, LoopVar) for atom, _ in outer) or varies(size):
            continue
        is_row = all(isinstance(atom, LoopVar) for atom, _ in inner.terms)
        nbytes = (inner.high - inner.low + 1) * dtype.itemsize
        if not is_row or varies(nbytes) or nbytes < _MIN_ROW_BYTES:
            continue
        sources = reachable(atom for atom, _ in outer)
        is_plain = not any(x.op in (Op.REDUCE, Op.RESULT, Op.STATE) for x in sources)
        is_indexed = any(isinstance(x, Load) for x in sources)
        if is_plain and is_indexed and size * dtype.itemsize >= _MIN_TABLE_BYTES:
            rows[s.slot, outer] = Row(s.slot, Index(inner.low, outer), min(nbytes, _MAX_ROW_BYTES))
    return list(rows.values())

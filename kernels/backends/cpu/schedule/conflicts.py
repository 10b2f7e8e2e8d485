"""How threads may share a scatter whose indices repeat, and keep the order at every element."""

import math
from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Store, stores_in
from functrace.kernels.ir.scalar import Index, LoopVar
from functrace.kernels.ir.sizes import varies

_MIN_ROW_WORK = 160  # scalar operations, beside which finding a row's owner costs little
_OWNED_BYTES = 1024  # consecutive ones that have one owner, so that few cache lines have two


def has_disjoint_rows(kernel: Kernel) -> bool:
    """Whether no two values of the first grid variable store to one element, as under `vmap`."""

    def keeps_apart(store: Store) -> bool:
        affine, first = store.index.affine, kernel.grid[0]
        rest = Index(0, tuple(term for term in affine.terms if term[0] is not first))
        return rest.high - rest.low < affine.coefficient(first)

    stores = stores_in(kernel.statements)
    return bool(kernel.grid) and len(stores) == 1 and keeps_apart(stores[0])


class Ownership(NamedTuple):
    """Two values of the first grid variable store to one element only if their `row` is the same.
    Rows that differ only in their low `bits` should have one owner."""

    row: Index
    bits: int


def ownership(kernel: Kernel) -> Ownership | None:
    """For a scatter of long slices: each thread can then pick out those that go to its own rows."""
    stores, first = stores_in(kernel.statements), kernel.grid[:1]
    if len(stores) != 1 or not first or kernel.work < _MIN_ROW_WORK * first[0].extent:
        return None
    terms = stores[0].index.affine.terms
    outer = tuple(term for term in terms if term[0].free <= {*first})
    inner = Index(0, tuple(term for term in terms if not term[0].free <= {*first}))
    is_slice = all(isinstance(atom, LoopVar) for atom, _ in inner.terms)
    if not outer or not is_slice or len(outer) > 1 and any(varies(k) for _, k in outer):
        return None
    spacing = abs(outer[0][1]) if len(outer) == 1 else math.gcd(*(k for _, k in outer))
    bits = (_OWNED_BYTES // stores[0].value.dtype.itemsize).bit_length() - 1
    return Ownership(Index(0, outer), bits) if inner.high - inner.low < spacing else None

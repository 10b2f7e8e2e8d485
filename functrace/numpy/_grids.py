"""Objects that build arrays from slice notation: `mgrid`, `ogrid`, `r_` and `c_`."""

from typing import Any

from numpy import index_exp, s_

from functrace.core.array import Array
from functrace.core.errors import located
from functrace.numpy._conversion import asarray
from functrace.numpy._creation import arange, linspace, meshgrid
from functrace.numpy._joining import concatenate, stack
from functrace.numpy._shapes import moveaxis, with_rank
from functrace.primitives.operators import promote

__all__ = ["c_", "index_exp", "mgrid", "ogrid", "r_", "s_"]


def _line(item: slice) -> Array:
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):
        return linspace(start, item.stop, int(abs(item.step)))
    return arange(start, item.stop, item.step)


class _Grid:
    """Indexed by slices, gives the coordinates of a grid. A step of `5j` asks for 5 points."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _line(key)
        if not key:
            return [] if self._sparse else arange(0)
        grids = meshgrid(*promote(*map(_line, key)), sparse=self._sparse, indexing="ij")
        return grids if self._sparse else stack(grids)


class _Joiner:
    """Indexed by arrays, scalars and slices, gives their concatenation.

    A leading string "axis,rank,start" sets the axis to join, the least rank of each part, and
    where a part of lower rank has its own axes. "r" and "c" ask for a row or a column.
    """

    def __init__(self, axis: int, rank: int, start: int) -> None:
        self._options = [axis, rank, start]

    def __getitem__(self, key: Any) -> Array:
        items = list(key) if isinstance(key, tuple) else [key]
        directive = items.pop(0) if items and isinstance(items[0], str) else ""
        try:
            given = [] if directive in ("", "r", "c") else list(map(int, directive.split(",")))
            axis, rank, start = given + self._options[len(given) :]
        except ValueError:
            raise ValueError(located(f"Cannot understand the directive {directive!r}.")) from None
        parts = []
        for item in items:
            part = _line(item) if isinstance(item, slice) else asarray(item)
            spare = max(rank - part.ndim, 0)
            first, own = start % (spare + 1), range(spare, spare + part.ndim)
            parts.append(moveaxis(with_rank(part, rank), own, range(first, first + part.ndim)))
        result = concatenate(parts, axis)
        if directive in ("r", "c") and result.ndim == 1:
            return result[None] if directive == "r" else result[:, None]
        return result


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(axis=0, rank=1, start=-1), _Joiner(axis=-1, rank=2, start=0)

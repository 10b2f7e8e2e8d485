"""One choice of sign, or complex phase, for eigenvectors and singular vectors.

A GPU has two solvers, and a transform may move a call from one to the other, so both make this
choice. The functions take Arrays, or CuPy's arrays with `place=cupy.asarray`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Place = Callable[[np.ndarray], Any]


def _turns(columns: Any, place: Place) -> Any:
    """The factor for each column that makes a weighted sum of it positive.

    The weights have no pattern. Rounding would decide a rule such as "the largest element is
    positive" for every matrix with a symmetry.
    """
    counts = np.arange(1.0, columns.shape[-2] + 1)[:, None]
    weights = np.cos(counts * counts).astype(np.finfo(columns.dtype).dtype)
    sums = (columns * place(weights)).sum(-2, keepdims=True)
    sums = sums + (sums == 0)
    return sums.conj() / abs(sums)


def settled_eigh(results: Sequence[Any], place: Place = np.asarray) -> list[Any]:
    values, *bases = results
    return [values, *(v * _turns(v, place) for v in bases)]


def settled_svd(results: Sequence[Any], place: Place = np.asarray) -> list[Any]:
    if len(results) == 1:
        return list(results)
    values, u, vh = results
    # The longer side decides, as it alone may have vectors with no partner.
    is_wide = u.shape[-2] < vh.shape[-1]
    long, short = (vh.swapaxes(-1, -2), u) if is_wide else (u, vh.swapaxes(-1, -2))
    turns = _turns(long, place)
    long, short = long * turns, short * turns[..., : values.shape[-1]].conj()
    return (
        [values, short, long.swapaxes(-1, -2)]
        if is_wide
        else [values, long, short.swapaxes(-1, -2)]
    )

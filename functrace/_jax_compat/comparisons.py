"""The comparisons of pytrees that libraries' own test helpers borrow from JAX's."""

from typing import Any

import numpy as np

from functrace.core import dtypes, trees

_TOLERANCE = {1: 1e-1, 2: 1e-2, 4: 1e-6, 8: 1e-15}  # by the bytes of a real number


def _tolerance(given: Any, dtype: np.dtype) -> float:
    if isinstance(given, dict):
        given = {np.dtype(key): value for key, value in given.items()}.get(dtype)
    if given is not None:
        return given
    return _TOLERANCE[dtypes.to_real(dtype).itemsize] if dtype in dtypes.INEXACT else 0


def check_close(xs: Any, ys: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Assert that two pytrees are close. A tolerance may be a dict by element type.

    As in JAX, the tolerances grow with the number of elements of a leaf.
    """

    def compare(x: Any, y: Any) -> None:
        x, y = np.asarray(x), np.asarray(y)
        assert x.shape == y.shape, f"The shapes {x.shape} and {y.shape} differ. {err_msg}"
        if x.dtype == y.dtype == dtypes.float0:
            return
        kinds = [dtypes.canonicalize(z.dtype) for z in (x, y)]
        absolute, relative = (x.size * max(_tolerance(t, k) for k in kinds) for t in (atol, rtol))
        x, y = (z.astype(np.float32) if z.dtype.kind == "V" else z for z in (x, y))
        np.testing.assert_allclose(x, y, relative, absolute, err_msg=err_msg)

    trees.map_leaves(compare, xs, ys)

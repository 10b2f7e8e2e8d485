"""The GPU's eager scatter, run with NumPy (and CuPy where there is a GPU) against a plain loop."""

import numpy as np
import pytest

from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.eager.scatter import scatter_in_parallel
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from tests.ops.spec import COMPLEX, FLOATS, INTEGERS, Maker

COMBINE = {"set": lambda old, new: new, "add": np.add, "min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize("library", ["numpy", "cupy"])
@pytest.mark.parametrize("combine", COMBINE)
@pytest.mark.parametrize("unique", [False, True])
def test_it_equals_a_loop(library, combine, unique):
    if library == "cupy" and why_cuda_is_unusable():
        pytest.skip(f"not run, as {why_cuda_is_unusable()}")
    xp = CUDA.xp if library == "cupy" else np
    rows = np.array([0, 2, -1, 1, 3, 2, 0] if unique else [0, 2, -1, 2, 3, 2, 0], np.int32)
    columns = np.array([0, 1, 0, 1, 0, 0, 1] if unique else [0, 1, 0, 1, 0, 1, 0], np.uint8)
    for dtype in FLOATS + INTEGERS + (COMPLEX if combine in ("set", "add") else ()):
        make = Maker(dtype)
        whole = make.indices(3, 2, 2, low=-5, high=5).astype(dtype)  # their sums are exact
        updates = np.stack([make.extremes()[::-1], make.indices(7, high=9).astype(dtype)], 1)
        expected = whole.copy()
        with np.errstate(all="ignore"):
            for row, column, update in zip(rows, columns, updates):
                if 0 <= row < 3:
                    expected[row, column] = COMBINE[combine](expected[row, column], update)
            x, values, *indices = map(xp.asarray, (whole, updates, rows, columns))
            found = scatter_in_parallel(xp, x, values, indices, combine, unique)
            found = (found if xp is np else found.get()).astype(dtype)
        exact = (lambda a: a.astype(np.float64)) if dtype in FLOATS else np.asarray
        np.testing.assert_array_equal(exact(found), exact(expected), err_msg=str(dtype))

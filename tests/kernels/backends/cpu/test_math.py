"""Each vector maths function keeps the accuracy that docs/limits.md states."""

import pytest

from benchmarks.accuracy import vector_functions, worst_error
from functrace.kernels.backends.cpu.machine import processor
from tests.support.accuracy import documented_bounds


@pytest.mark.skipif(not processor().vector_bytes, reason="this processor has no vector emitter")
def test_errors_are_within_the_stated_bounds(request):
    count = 2_000_000 if request.config.getoption("thorough") else 9000
    errors = {function: worst_error(*function, count) for function in vector_functions()}
    bounds = documented_bounds()
    assert {f: error for f, error in errors.items() if not error[0] <= bounds[f]} == {}

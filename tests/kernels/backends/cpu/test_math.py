"""Each vector maths function keeps the accuracy that docs/limits.md states."""

import re

import pytest

from benchmarks.accuracy import vector_functions, worst_error
from functrace.kernels.backends.cpu.machine import processor
from tests.support.processes import ROOT


def _stated_bounds():
    page = (ROOT / "docs" / "limits.md").read_text()
    for name, *bounds in re.findall(r"^\| `(\w+)` \| ([\d.]+|C) \| ([\d.]+|C) \|$", page, re.M):
        yield from (((name, f"float{bits}"), x) for bits, x in zip((32, 64), bounds))


@pytest.mark.skipif(not processor().vector_bytes, reason="this processor has no vector emitter")
def test_errors_are_within_the_stated_bounds(request):
    count = 2_000_000 if request.config.getoption("thorough") else 9000
    errors = {function: worst_error(*function, count) for function in vector_functions()}
    bounds = dict(_stated_bounds())
    assert {f: error for f, error in errors.items() if not error[0] <= float(bounds[f])} == {}

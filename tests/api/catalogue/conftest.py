"""A way to run a property's computation on each emitter."""

import numpy as np
import pytest

import functrace as ft
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from tests.support.backends import EMITTERS, emitting


@pytest.fixture(scope="module", params=EMITTERS)
def run(request):
    """run(function, *arrays) gives NumPy results. Each definition compiles only once."""
    if request.param == "cuda" and why_cuda_is_unusable():
        pytest.skip(f"not run, as {why_cuda_is_unusable()}")
    if request.param in ("numba", "wgpu") and not request.config.getoption("thorough"):
        pytest.skip("needs --thorough")
    compiled = {}

    def call(function, *arguments):
        with emitting(request.param):
            results = compiled.setdefault(function.__code__, ft.jit(function))(*arguments)
            return ft.tree.map(np.asarray, results)

    return call

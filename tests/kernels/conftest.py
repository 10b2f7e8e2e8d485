import pytest

import functrace as ft


@pytest.fixture(params=["simd", "numba"])
def cpu_code(request):
    """Runs a test on the CPU, once with each emitter."""
    with ft.config.override("device", "cpu"), ft.config.override("cpu_code", request.param):
        yield request.param

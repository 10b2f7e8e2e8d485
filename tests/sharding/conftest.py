import pytest

import functrace as ft


@pytest.fixture
def devices():
    """Four CPU devices."""
    with ft.default_device("cpu"), ft.config.override("num_cpu_devices", 4):
        yield ft.devices()

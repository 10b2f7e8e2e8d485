"""Every test here runs on wgpu, or is skipped."""

import contextlib
import dataclasses
from unittest import mock

import pytest

import functrace as ft
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.device import WGPU
from tests.support.backends import emitting


@pytest.fixture(autouse=True)
def on_wgpu():
    with emitting("wgpu"):
        yield


@pytest.fixture
def tiled(monkeypatch):
    """Even small products take the tiled matmul."""
    monkeypatch.setattr("functrace.kernels.backends.wgpu.runtime.translation.is_small", lambda _: 0)
    with ft.config.override("cache_dir", None):
        yield


@pytest.fixture
def adapter_with(on_wgpu):
    """`adapter_with(**changes)` gives the adapter other capabilities until the test ends."""

    def forget():
        ft.clear_caches()
        WGPU.release_memory()

    with contextlib.ExitStack() as stack:

        def change(**changes):
            adapter = probe.chosen_adapter()
            changed = dataclasses.replace(adapter.capabilities, **changes)
            stack.callback(forget)
            stack.enter_context(mock.patch.object(adapter, "capabilities", changed))
            forget()

        yield change

"""What we give the CUDA driver, checked against cuda-bindings. No GPU is needed."""

import ctypes
import struct
from unittest import mock

import pytest

from functrace.kernels.backends.cuda import driver, probe, scope

cu = pytest.importorskip("cuda.bindings.driver")


def test_the_constants_that_are_needed_before_cuda_bindings_loads():
    known = {**cu.CUresult.__members__, **cu.CUdevice_attribute.__members__}
    ours = {name: value for name, value in vars(probe).items() if name.startswith("CU")}
    assert len(ours) == 3 and ours == {name: known[name].value for name in ours}
    assert int(cu.CU_STREAM_LEGACY) == scope.LEGACY_STREAM


def test_a_conditional_node_has_the_layout_of_the_drivers_header(monkeypatch):
    bodies, seen = (ctypes.c_void_p * 3)(1 << 40, 12, 13), []

    def add_node(name, graph, after, count, params):
        seen.append(ctypes.string_at(params, 256))
        ctypes.c_void_p.from_address(params.value + 32).value = ctypes.addressof(bodies)
        return 5

    monkeypatch.setattr(driver, "create", add_node)
    monkeypatch.setattr(driver, "gpu_scope", lambda: mock.Mock(context=1 << 41))
    nodes, graphs = driver.Graph(1).add_conditional([], driver.SWITCH, 1 << 42, 3)
    assert nodes == [5] and [graph.handle.value for graph in graphs] == list(bodies)
    assert seen == [struct.pack("i12xQiIQQ208x", 13, 1 << 42, 2, 3, 0, 1 << 41)]

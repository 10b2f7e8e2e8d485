"""A few of the fuzzer's programs, and proof that it finds and shrinks the faults that it seeks."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.devices import why_cuda_is_unusable
from functrace.kernels.fusion import group
from functrace.kernels.lowering import contraction
from functrace.kernels.lowering import pointwise as scalar_ops
from functrace.primitives import pointwise
from tests.fuzz.runner import report

COUNTS = {"simd": 40, "numba": 2, "cuda": 25, "derivatives": 30}


@pytest.mark.parametrize("emitter", COUNTS)
def test_random_programs(emitter, request):
    if emitter == "cuda" and (reason := why_cuda_is_unusable()):
        pytest.skip(reason)
    for seed in range(COUNTS[emitter] * (20 if request.config.getoption("thorough") else 1)):
        assert not (text := report(seed, emitter)), text


def _first_report(emitter):
    with ft.config.override("cache_dir", None):
        return next(filter(None, (report(seed, emitter, 40) for seed in range(100))))


def test_a_slightly_wrong_kernel_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(scalar_ops, "_SAME_NAME", scalar_ops._SAME_NAME - {"sub"})
    wrong = lambda x, y: x - y * 1.0001 if x.dtype == np.float32 else x - y
    monkeypatch.setitem(scalar_ops._SPELLED_OUT, "sub", wrong)
    text = _first_report("simd")
    assert "are wrong" in text and text.partition("def main")[2].count(" = ") <= 3


def test_contraction_of_equal_products_is_found(monkeypatch):
    monkeypatch.setattr(contraction, "_exposed_values", lambda program: set())
    assert "leaves_residue" in _first_report("simd")


def test_a_wrong_transpose_is_found(monkeypatch):
    monkeypatch.setattr(pointwise.mul, "transpose", pointwise.add.transpose)
    assert "<Jv, w>" in _first_report("derivatives")


@pytest.mark.parametrize("shift", [1, -1])
def test_check_memory_catches_a_write_beside_an_array(monkeypatch, shift):
    position = group.Lowering.position
    monkeypatch.setattr(group.Lowering, "position", lambda *given: position(*given) + shift)
    with ft.config.override("check_memory", True), pytest.raises(AssertionError, match="wrote"):
        ft.jit(lambda x: x + 1)(jnp.ones(100))

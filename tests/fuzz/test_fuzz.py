"""A few of the fuzzer's programs, and proof that it finds and shrinks the faults that it seeks."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.primitive import TRANSPOSE_RULES
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.fusion import group
from functrace.kernels.lowering import contraction
from functrace.kernels.lowering import pointwise as scalar_ops
from functrace.primitives import pointwise
from functrace.transforms.sharding.layouts import Grid
from tests.fuzz.generator import draw
from tests.fuzz.runner import report
from tests.support.backends import require_wgpu

# How many programs a run takes, from how many, and how many `--thorough` takes. About one program
# in 1,000 is a false alarm, so a run draws only among the first seeds, which are known to pass.
SAMPLES = {
    "simd": (30, 300, 800),
    "numba": (1, 12, 40),
    "cuda": (25, 25, 500),
    "wgpu": (12, 300, 2000),
    "simulated": (30, 300, 800),
    "generic": (8, 600, 600),
    "sizes": (4, 18, 18),
    "sizes-simulated": (2, 4, 4),
    "derivatives": (30, 600, 600),
    "sharded": (40, 1000, 1000),
    "mesh": (4, 100, 100),
}


@pytest.mark.parametrize("emitter", SAMPLES)
def test_random_programs(emitter, rotation):
    if emitter == "cuda" and (reason := why_cuda_is_unusable()):
        pytest.skip(reason)
    if emitter == "wgpu":
        require_wgpu()
    count, known, most = SAMPLES[emitter]
    seeds = range(most if rotation.thorough else known)
    for seed in rotation.sample(f"fuzz {emitter}", seeds, count):
        assert not (text := report(seed, emitter)), text


def _first_report(emitter, seeds=range(100), most_trials=40):
    with ft.config.override("cache_dir", None):
        return next(filter(None, (report(seed, emitter, most_trials) for seed in seeds)))


def test_a_slightly_wrong_kernel_is_found_and_shrunk(monkeypatch):
    monkeypatch.delitem(scalar_ops._SAME_NAME, "sub")
    wrong = lambda x, y: x - y * 1.0001 if x.dtype == np.float32 else x - y
    monkeypatch.setitem(scalar_ops._DECOMPOSITIONS, "sub", wrong)
    text = _first_report("simd")
    assert "are wrong" in text and text.partition("def main")[2].count(" = ") <= 3


def test_contraction_of_equal_products_is_found(monkeypatch):
    monkeypatch.setattr(contraction, "_exposed_values", lambda program: set())
    seeds = (seed for seed in range(100) if "leaves_residue" in str(draw(seed)))
    assert "are wrong" in _first_report("simd", seeds, 0)


def test_a_device_that_takes_the_wrong_part_is_found(monkeypatch):
    monkeypatch.setattr(Grid, "member", lambda grid, axes, dtype="int32": jnp.zeros((), dtype))
    assert "are wrong" in _first_report("sharded", most_trials=0)


def test_a_wrong_transpose_is_found(monkeypatch):
    monkeypatch.setitem(TRANSPOSE_RULES, pointwise.mul, TRANSPOSE_RULES[pointwise.add])
    assert "<Jv, w>" in _first_report("derivatives", most_trials=0)


@pytest.mark.parametrize("shift", [1, -1])
def test_check_memory_catches_a_write_beside_an_array(monkeypatch, shift):
    position = group.Lowering.flat_index
    monkeypatch.setattr(group.Lowering, "flat_index", lambda *given: position(*given) + shift)
    with pytest.raises(AssertionError, match="index is in bounds"):
        ft.jit(lambda x: x + 1)(jnp.ones(100))
    with (
        ft.config.override("check_programs", False),
        ft.config.override("check_memory", True),
        pytest.raises(AssertionError, match="wrote"),
    ):
        ft.jit(lambda x: x + 1)(jnp.ones(100))

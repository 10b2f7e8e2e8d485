"""The GPU's own eager kernels, against NumPy and the CPU. Without a GPU they are only compiled."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cuda.codegen.nvrtc import compile_source
from functrace.kernels.backends.cuda.eager import kernels
from tests.support.arrays import normal
from tests.support.backends import needs_gpu


@pytest.mark.parametrize(
    ("type", "body"),
    [
        ("unsigned long long", kernels.threefry_source()),
        ("float", kernels.erf_inv_source()),
        ("short", kernels.shift_source(False, True)),
    ],
    ids=["threefry", "erf_inv", "shift"],
)
def test_a_formula_writes_valid_source(type, body):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = f"typedef {type} T; __global__ void f(T x, T y, T& out) {{ {body}; }}"
    assert compile_source(source).startswith((b"\x7fELF", b"//"))


@needs_gpu
def test_random_numbers_are_those_of_the_cpu():
    def draw(device):
        with ft.config.override("device", device):
            key = ft.random.key(5)
            return np.asarray(ft.random.bits(key, (7, 9))), np.asarray(
                ft.random.normal(key, (9999,))
            )

    (bits, normals), expected = draw("cuda"), draw("cpu")
    np.testing.assert_array_equal(bits, expected[0])
    np.testing.assert_allclose(normals, expected[1], rtol=2e-6)


@needs_gpu
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
def test_shifts_by_any_count(dtype):
    x, count = np.array([[-128], [-1], [93]]).astype(dtype), np.arange(-2, 35).astype(dtype)
    on_gpu = ft.device_put(x, "cuda")
    np.testing.assert_array_equal(jnp.left_shift(on_gpu, count), x << count)
    np.testing.assert_array_equal(jnp.right_shift(on_gpu, count), x >> count)


@needs_gpu
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 5, 7), (900, 33, 1), (1, 700_001, 1), (2, 9001, 45)]
)
@pytest.mark.parametrize("axes", [(0,), (1,), (1, 2), (0, 2), (0, 1, 2)])
def test_reductions(shape, axes):
    x = normal(*shape) + 1
    total = ft.device_put(x, "cuda").sum(axes)
    np.testing.assert_allclose(total, x.sum(axes, np.float64), rtol=2e-7)
    counts = (9 * x).astype(np.int32)
    np.testing.assert_array_equal(ft.device_put(counts, "cuda").min(axes), counts.min(axes))
    x.flat[x.size // 3] = np.nan
    np.testing.assert_array_equal(ft.device_put(x, "cuda").max(axes), x.max(axes))

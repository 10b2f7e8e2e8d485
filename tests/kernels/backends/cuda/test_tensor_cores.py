"""The GPU's attention and convolution against float64 NumPy. With no GPU, a few are compiled."""

import functools
import importlib.util

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable

pytest.importorskip("cuda.bindings.nvrtc")

from functrace.kernels.backends.cuda import driver
from functrace.kernels.ir.plan import LibraryCall, all_steps
from tests.support.attention_cases import (
    assert_all_close,
    operands,
    reference,
    variants,
    with_gradients,
)
from tests.support.backends import needs_gpu

needs_cudnn = pytest.mark.skipif(not importlib.util.find_spec("cudnn"), reason="needs cuDNN")
# The element type, the precision of products, and the tolerance.
NUMBERS = {
    "bfloat16": (ml_dtypes.bfloat16, None, 1.5e-2),
    "float16": (np.float16, None, 2e-3),
    "float32": (np.float32, "float32", 2e-6),
    "tf32": (np.float32, "tensorfloat32", 5e-3),
}
ATTENTION = ["attention_forward", "attention_query_gradient + attention_key_gradient"]


@pytest.fixture(autouse=True)
def without_cudnn():
    with ft.config.override("cudnn", False):
        yield


def pretend(monkeypatch, **limits):
    changed = driver.limits()._replace(**limits)
    monkeypatch.setattr(driver, "limits", lambda: changed)


def compiled(function, arrays):
    """The jitted function, its plan, and the names of the plan's routines."""
    jitted = ft.jit(functools.partial(function))
    plan = jitted.lower(*arrays).compile(device="cuda").executable.plan
    calls = [step for step in all_steps(plan.steps) if isinstance(step, LibraryCall)]
    return jitted, plan, [repr(call.kernel) for call in calls]


def run(function, arrays, routines, precision=None):
    with ft.config.override("default_matmul_precision", precision):
        jitted, _, found = compiled(function, arrays)
        assert set(found) == set(routines)
        if reason := why_cuda_is_unusable():
            pytest.skip(f"compiled but not run, as {reason}")
        with ft.config.override("device", "cuda"):
            return jitted(*arrays)


def check_attention(numbers, sizes, variant, routines=ATTENTION):
    (dtype, precision, tolerance), options = NUMBERS[numbers], variants(*sizes[:4])[variant]
    arrays = operands(*sizes, dtype)
    if variant == "key bias":
        routines = routines[:1]  # the gradient of such a bias comes from the decomposition
    found = run(functools.partial(with_gradients, **options), arrays, routines, precision)
    assert_all_close(found, reference(*arrays, **options), tolerance)


def test_attention_with_every_operand():
    check_attention("bfloat16", (2, 75, 131, 4, 2, 20), "mask and bias")


@needs_gpu
@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("variant", variants(1, 1, 2, 1))
def test_attention_variants(variant, numbers):
    check_attention(numbers, (3, 331, 270, 4, 2, 64), variant)


@needs_gpu
@pytest.mark.parametrize(
    ("numbers", "sizes"),
    [
        ("float16", (2, 1, 700, 6, 1, 128)),
        ("float16", (1, 200, 1, 2, 2, 8)),
        ("float16", (1, 256, 256, 2, 2, 96)),
        ("bfloat16", (1, 130, 190, 2, 1, 192)),
        ("bfloat16", (1, 130, 190, 1, 1, 256)),
        ("float32", (2, 63, 65, 3, 3, 5)),
        ("float32", (1, 100, 4000, 1, 1, 80)),
    ],
)
def test_attention_sizes(numbers, sizes):
    if driver.limits().shared_bytes < 200_000 and sizes[-1] > 64:
        pytest.skip("too little shared memory for such wide heads")
    check_attention(numbers, sizes, "plain")


def test_slices_of_one_projection_and_their_gradients_need_no_copy():
    *inputs, dy = operands(2, 150, 150, 2, 1, 32, np.float16)
    joined = lambda parts: np.concatenate([x.reshape(2, 150, -1) for x in parts], 2)

    def attend(projection):
        parts = (x.reshape(2, 150, -1, 32) for x in jnp.split(projection, [64, 96], 2))
        return nn.dot_product_attention(*parts, is_causal=True)

    function, arrays = lambda x, dy: ft.vjp(attend, x)[1](dy), [joined(inputs), dy]
    assert not compiled(function, arrays)[1].kernels
    expected = joined(reference(*inputs, dy, is_causal=True)[1:])
    assert_all_close(run(function, arrays, ATTENTION), [expected], 2e-3)


@needs_gpu
@pytest.mark.parametrize("numbers", ["bfloat16", "float32"])
def test_huge_scores_pick_one_key(numbers):
    dtype, precision, tolerance = NUMBERS[numbers]
    q, k, v, dy = operands(1, 70, 90, 1, 1, 24, dtype)
    arrays = [(q * 2**14).astype(dtype), (k * 2**14).astype(dtype), v, dy]
    output, _, _, d_value = run(with_gradients, arrays, ATTENTION, precision)
    assert_all_close([output, d_value], reference(*arrays)[::3], max(tolerance, 1e-5))


@needs_gpu
def test_gradients_have_the_same_bits_on_every_run():
    arrays = operands(2, 1000, 1000, 8, 2, 64, np.float16)
    with ft.config.override("cudnn", True), ft.config.override("deterministic", True):
        first, second = (run(with_gradients, arrays, ATTENTION) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@needs_gpu
def test_second_derivatives_pass_through_the_kernels():
    def function(q, k, v, dy):
        return ft.grad(lambda *xs: sum((x**2).sum() for x in with_gradients(*xs)))(q, k, v, dy)

    arrays = operands(1, 70, 90, 2, 1, 16)
    with ft.config.override("device", "cpu"):
        expected = np.asarray(function(*arrays))
    assert_all_close([run(function, arrays, ATTENTION)], [expected], 1e-5)


@needs_gpu
def test_16384_tokens_take_little_memory():
    arrays = operands(1, 16384, 16384, 2, 2, 64, np.float16)
    function = functools.partial(with_gradients, is_causal=True)
    assert compiled(function, arrays)[1].scratch_size < 2**20
    found = run(function, arrays, ATTENTION)
    q, k, v, dy = arrays
    mask = np.arange(16384) <= np.arange(16384 - 100, 16384)[:, None]
    expected = reference(q[:, -100:], k, v, dy[:, -100:], mask=mask)
    assert_all_close([x[:, -100:] for x in found], [x[:, -100:] for x in expected], 1e-4)


@pytest.mark.parametrize("limits", [{"architecture": 75}, {"shared_bytes": 32 << 10}])
def test_a_device_that_the_kernels_do_not_fit_gets_the_decomposition(monkeypatch, limits):
    pretend(monkeypatch, **limits)
    assert not compiled(nn.dot_product_attention, operands(1, 9, 9, 1, 1, 64)[:3])[2]


def convolved(x, w, dy, strides, padding, dilations, groups):
    """The output and the two gradients of <output, dy>, one tap at a time."""
    x, w = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)]), w.astype(float)
    split = lambda a: a.reshape(*a.shape[:-1], groups, -1)
    y, dx, dw, dy = (
        np.zeros(dy.shape),
        np.zeros(x.shape),
        np.zeros(w.shape),
        split(dy.astype(float)),
    )
    for tap in np.ndindex(w.shape[:-2]):
        steps = zip(tap, dilations, strides, y.shape[1:])
        seen = (slice(None), *(slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in steps))
        patch, rows = split(x[seen]), lambda a: a.reshape(-1, *a.shape[-2:])
        split(y)[...] += np.einsum("...gc,cgf->...gf", patch, split(w[tap]))
        split(dx)[seen] += np.einsum("...gf,cgf->...gc", dy, split(w[tap]))
        split(dw)[tap] = np.einsum("rgc,rgf->cgf", rows(patch), rows(dy))
    inside = (slice(None), *(slice(a, n - b) for (a, b), n in zip(padding, x.shape[1:])))
    return [y, dx[inside], dw]


# The shapes of x and w, strides, padding, dilations and groups.
CONVOLUTIONS = {
    "image": ((3, 9, 11, 3), (3, 3, 3, 10), (1, 1), [(1, 1)] * 2, (1, 1), 1),
    "deep": ((9, 14, 13, 72), (3, 2, 72, 128), (1, 1), [(1, 2), (0, 0)], (2, 1), 1),
    "wide": ((2, 150, 128), (3, 128, 256), (1,), [(1, 1)], (1,), 1),
    "grouped": ((3, 401, 20), (3, 10, 140), (2,), [(2, 1)], (2,), 2),
    "volume": ((2, 4, 7, 5, 8), (2, 3, 2, 8, 6), (1, 2, 1), [(0, 1), (1, 1), (0, 0)], (1, 1, 1), 1),
}
DEPTHWISE = {
    "square": ((3, 11, 23, 24), (7, 7, 1, 24), (1, 1), [(3, 3)] * 2, (1, 1), 24),
    "strided": ((2, 12, 21, 10), (3, 4, 1, 10), (2, 2), [(0, 1), (2, 1)], (2, 1), 10),
    "long": ((4, 101, 9), (15, 1, 9), (1,), [(28, 0)], (2,), 9),
    "fours": ((2, 9, 14, 20), (3, 3, 4, 20), (1, 1), [(1, 1)] * 2, (1, 1), 5),
    "uneven": ((2, 9, 14, 8), (2, 3, 2, 12), (1, 1), [(1, 0)] * 2, (1, 1), 4),
}


def check_convolution(
    numbers, name, routines=("convolution_forward", "convolution_kernel_gradient")
):
    dtype, precision, tolerance = NUMBERS[numbers]
    x_shape, w_shape, strides, padding, dilations, groups = (CONVOLUTIONS | DEPTHWISE)[name]
    space = "DHW"[-len(strides) :]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    convolve = lambda x, w: lax.conv_general_dilated(
        x, w, strides, padding, None, dilations, layout, groups
    )

    def function(x, w, dy):
        y, pull_back = ft.vjp(convolve, x, w)
        return [y, *pull_back(dy)]

    normal = lambda shape: np.random.default_rng(shape).normal(size=shape).astype(dtype)
    arrays = [normal(x_shape), normal(w_shape)]
    arrays.append(normal(ft.eval_shape(convolve, *arrays).shape))
    found = run(function, arrays, routines, precision)
    assert_all_close(found, convolved(*arrays, strides, padding, dilations, groups), tolerance)


@pytest.mark.parametrize(
    ("numbers", "name"),
    [
        ("float32", "square"),
        ("bfloat16", "strided"),
        ("float16", "long"),
        ("float32", "fours"),
        ("float16", "uneven"),
    ],
)
def test_depthwise_convolution(numbers, name):
    check_convolution(numbers, name, ["depthwise_forward", "depthwise_kernel_gradient"])


def test_convolution_of_an_image():
    check_convolution("float16", "image")


@needs_gpu
@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, numbers):
    check_convolution(numbers, name)


@needs_gpu
def test_tf32_convolution_rounds_to_the_nearest():
    x = np.array([1 + 0.75 * 2**-10, -1 - 0.25 * 2**-10, np.inf, np.nan], "f").reshape(1, 1, 4)
    w = x[..., :1]
    function = lambda x, w: lax.conv(x, w, (1,), "VALID")
    found = run(function, [x, w], ["convolution_forward"], "tensorfloat32")
    up = 1 + 2**-10
    np.testing.assert_array_equal(found[0, 0], [up * up, -up, np.inf, np.nan])


@needs_gpu
def test_float32_convolution_keeps_infinities_and_the_largest_numbers():
    x = np.array([np.inf, -np.inf, np.nan, np.finfo("f").max, 1e-30], "f").reshape(1, 1, 5)
    w = np.array([1, -0.3, 0], "f").reshape(3, 1, 1)
    found = run(lambda x, w: lax.conv(x, w, (1,), "VALID"), [x, w], ["convolution_forward"])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found[0], w[:, 0] * x[0], 1e-6)


@pytest.mark.parametrize("numbers", ["bfloat16", pytest.param("tf32", marks=needs_gpu)])
@pytest.mark.parametrize("check", [check_attention, check_convolution])
def test_the_instructions_of_other_architectures(monkeypatch, check, numbers):
    if driver.limits().architecture != 90:
        pytest.skip("they are this device's own")
    monkeypatch.setattr(
        "functrace.kernels.backends.cuda.library.tensor_cores.has_wgmma", lambda *_: False
    )
    check(numbers, *([(2, 200, 150, 2, 1, 40), "window"] if check is check_attention else ["deep"]))


@needs_gpu
@needs_cudnn
@pytest.mark.parametrize("variant", ["plain", "causal"])
def test_cudnn_attention(variant):
    q, k, v, dy = operands(2, 1100, 1100, 4, 2, 64, np.float16)
    fused, options = np.concatenate([q, k, v], 2), {"is_causal": variant == "causal"}
    function = lambda fused, dy: with_gradients(*jnp.split(fused, [4, 6], 2), dy, **options)
    with ft.config.override("cudnn", True):
        found = run(function, [fused, dy], ["cudnn.sdpa", "cudnn.sdpa_backward"])
    assert_all_close(found, reference(q, k, v, dy, **options), 2e-3)


@needs_gpu
@needs_cudnn
@pytest.mark.parametrize(("numbers", "name"), [("tf32", "deep"), ("bfloat16", "volume")])
def test_cudnn_convolution(numbers, name):
    with ft.config.override("cudnn", True):
        check_convolution(numbers, name, ["cudnn.conv_fprop", "cudnn.conv_wgrad"])

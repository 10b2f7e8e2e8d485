"""Each kind of CUDA kernel and step, against NumPy. Without a GPU they are compiled, and
those that need no library run in an interpreter of the GPU IR."""

import concurrent.futures
import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.errors import DeviceError
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable

pytest.importorskip("cuda.bindings.nvrtc")

from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen import nvrtc
from functrace.kernels.backends.cuda.codegen.prelude import PRELUDE, SUPPORT
from functrace.kernels.backends.cuda.parts import SourceLaunch
from functrace.kernels.backends.cuda.runtime import epilogues, graphs
from functrace.kernels.ir.plan import LibraryCall, Matmul, Repeat, all_steps
from functrace.kernels.ir.primitives import library_call
from tests.support.arrays import normal
from tests.support.backends import needs_gpu, plan_of
from tests.support.gpu_interpreter import simulating

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}
# Enough elements for the mappings that are chosen once the device is full.
MANY = driver.limits().processors * 4096


def integers(high, *shape, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(0, high, shape).astype(dtype)


def assert_close(got, expected):
    for x, y in zip(ft.tree.leaves(got), ft.tree.leaves(expected), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert x.shape == y.shape
        if tolerance := TOLERANCES.get(x.dtype.name):
            scale = np.abs(y[np.isfinite(y)]).max(initial=0)
            np.testing.assert_allclose(x.astype(np.float64), y, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(x, y)


def check(function, *arguments, reference=None, mentions=()):
    """`function` takes the array module first, so by default it is its own reference."""
    jitted = ft.jit(lambda *arrays: function(jnp, *arrays))
    with ft.config.override("enable_x64", any(x.dtype.itemsize == 8 for x in arguments)):
        compiled = jitted.lower(*arguments).compile(device="cuda")
        for text in mentions:
            assert text in compiled.as_text().removeprefix(PRELUDE.lstrip())
        reason, plan = why_cuda_is_unusable(), compiled.executable.plan
        is_generated = not any(isinstance(s, (Matmul, LibraryCall)) for s in all_steps(plan.steps))
        if reason and not (is_generated and sum(k.work for k in plan.kernels) < 10**8):
            pytest.skip(f"compiled but not run, as {reason}")
        with simulating(), ft.config.override("device", "simulated" if reason else "cuda"):
            got = jitted(*arguments)
    wide = [x.astype(np.float64) if x.dtype.name in TOLERANCES else x for x in arguments]
    assert_close(got, reference(*wide) if reference else function(np, *wide))


def softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, BFLOAT16, np.int8])
def test_pointwise_work_uses_packs(dtype):
    x, bias = (4 * normal(MANY // 32, 64)).astype(dtype), (4 * normal(64)).astype(dtype)
    check(
        lambda xp, x, b: xp.maximum(x + b, x),
        x,
        bias,
        mentions=["*(const VectorOf<", "*(VectorOf<"],
    )


@pytest.mark.parametrize("size", [1, 31, 257, MANY + 1, 3 * MANY + 1])
def test_sizes_that_fill_no_block(size):
    check(lambda xp, x: xp.tanh(x) * 2, normal(size))


VIEWS = {
    "unaligned slice": lambda xp, x: x[:, 1:-3] + x[:, 4:],
    "pad": lambda xp, x: xp.pad(x, ((1, 2), (4, 8))) + 1,
    "concatenate": lambda xp, x: xp.concatenate([x, 2 * x[:, :12]], 1),
    "flip": lambda xp, x: x[::-1, ::-1] - x,
    "transpose": lambda xp, x: x.T * 2,
    "ragged transpose": lambda xp, x: x[3:, 1:].T * 2,
    "batched transpose": lambda xp, x: x.reshape(2, -1, 64).transpose(0, 2, 1) * 2,
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    check(VIEWS[name], normal(MANY // 64, 64))


@pytest.mark.parametrize(
    "shape", [(1, 7), (70, 10), (33, 100), (300, 384), (9, 1001), (140, 4096), (3, 40_000)]
)
def test_rows(shape):
    check(softmax, normal(*shape))


@pytest.mark.parametrize("shape", [(5, 3), (100, 37), (3000, 10), (600, 768), (70, 9000)])
def test_sums_along_each_axis(shape):
    check(lambda xp, x: (x.sum(0), (x * x).sum(1), x.max(0), xp.abs(x).sum()), normal(*shape))


@pytest.mark.parametrize("axes", [(1,), (0, 2), (0, 1)])
def test_sums_over_middle_and_split_axes(axes):
    check(lambda xp, x: x.sum(axes), normal(24, 90, 40))


@pytest.mark.parametrize("shape", [(3, 1000, 2, 16), (2, 90, 5, 20)])
def test_a_few_groups_share_out_their_longer_axis(shape):
    centred = lambda xp, x: x - (x * x).mean((1, 3), keepdims=True)
    check(centred, normal(*shape))


@needs_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_both_solvers_give_vectors_the_same_phases(dtype):
    line = (2 * np.eye(8) - np.eye(8, k=1) - np.eye(8, k=-1)).astype(dtype)  # elements tie in size
    a = (normal(2, 7, 4) + (1j if dtype == np.complex64 else 1) * normal(2, 7, 4, seed=1)).astype(
        dtype
    )

    def bases(line, a):
        svds = (jnp.linalg.svd(x, full_matrices=False) for x in (a, a.mT, a[0, :4]))
        return jnp.linalg.eigh(line), jnp.linalg.eigh(a.mT.conj() @ a), *svds

    with ft.config.override("device", "cuda"):
        for got, eager in zip(*(ft.tree.leaves(f(line, a)) for f in (ft.jit(bases), bases))):
            np.testing.assert_allclose(got, eager, atol=1e-4)


def test_a_loop_of_many_library_calls_is_not_unrolled():
    step = lambda a: lambda _, b: ft.scipy.linalg.solve_triangular(a, b, lower=True)
    types = (ft.ShapeDtypeStruct((200, 600, n), np.float32) for n in (600, 1))
    lowered = ft.jit(lambda a, b: lax.fori_loop(0, 50, step(a), b)).lower(*types)
    (loop,) = (s for s in lowered.compile(device="cuda").executable.plan.steps if type(s) is Repeat)
    assert graphs.unroll_factor(loop) == 1


@needs_gpu
def test_a_deterministic_scatter_keeps_subnormal_numbers():
    updates = np.full(6, 1e-42, np.float32)
    with ft.config.override("deterministic", True):
        got = ft.jit(lambda i, u: jnp.zeros(2).at[i].add(u))(np.arange(6) % 2, updates)
    np.testing.assert_array_equal(np.asarray(got), 3 * updates[:2])


def test_spectra_without_vectors():
    a = normal(50, 7, 5)
    check(
        lambda xp, a: (xp.linalg.svdvals(a), xp.linalg.eigvalsh(a.mT @ a)), a, mentions=["jacobi"]
    )


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.int64, np.float64])
def test_reductions_of_other_types(dtype):
    x = integers(100, 50, 700).astype(dtype)
    check(lambda xp, x: (x.max(1), x.min(0), x.argmax(1), (x == 0).any(0)), x)


def test_nan_wins_a_maximum():
    x = normal(40, 300)
    x[7, 123] = np.nan
    check(lambda xp, x: (x.max(1), x.min(0)), x)


def test_rows_and_column_sums_in_one_pass():
    def normalised(xp, x, gain):
        centred = x - x.mean(1, keepdims=True)
        y = centred / xp.sqrt((centred**2).mean(1, keepdims=True))
        return y * gain, (y * x).sum(0), x.sum(0)

    check(normalised, normal(2001, 384), normal(384), mentions=["total"])


def test_a_row_kernel_may_overwrite_its_input():
    check(lambda xp, x, w: softmax(xp, x @ w) @ w.T, normal(150, 40), normal(40, 2048) / 8)


@pytest.mark.parametrize("count", [50, MANY // 4])
def test_nested_reductions(count):
    nearest = lambda xp, x, c: ((x[:, None] - c) ** 2).sum(-1).min(1)
    check(nearest, normal(count, 8), normal(40, 8))


@pytest.mark.parametrize("op", ["add", "min", "max", "multiply"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.int64])
def test_colliding_scatters(op, dtype):
    def expected(x, places, updates):
        getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op)).at(x, places, updates)
        return x

    updates = (2 * integers(2, 500, 3) - 1).astype(dtype)
    scatter = lambda xp, x, places, updates: getattr(x.at[places], op)(updates)
    x = integers(5, 11, 3, dtype=dtype)
    check(scatter, x, integers(11, 500), updates, reference=expected, mentions=["atomic"])


@pytest.mark.skipif(driver.limits().architecture < 90, reason="needs atomic additions of packs")
@pytest.mark.parametrize("offset", [0, 1])
def test_rows_are_added_by_packs_where_aligned(offset):
    def expected(x, places, updates):
        np.add.at(x[:, offset : offset + 60], places[places < 1000], updates[places < 1000])
        return x

    scatter = lambda xp, x, places, updates: x.at[places, offset : offset + 60].add(updates)
    arrays = normal(1000, 64), integers(1100, 4001), normal(4001, 60)
    mention = "add_atomically(" if offset else "VectorOf<float, 4>{v"
    check(scatter, *arrays, reference=expected, mentions=[mention])


@pytest.mark.parametrize(
    ("lanes", "states", "is_one_kernel"), [(8, 4, True), (8, 24, False), (MANY // 32, 24, True)]
)
def test_a_few_wide_lanes_run_step_by_step(lanes, states, is_one_kernel):
    step = lambda xp, best, moves: (
        xp.max(best[:, :, None] + moves, 1) * 0.5 - xp.min(best, 1)[:, None]
    )
    loop = lambda best, moves: lax.fori_loop(0, 30, lambda _, x: step(jnp, x, moves), best)
    arrays = normal(lanes, states), normal(states, states)
    plan = ft.jit(loop).lower(*arrays).compile(device="cuda").executable.plan
    assert any(isinstance(s, Repeat) for s in plan.steps) != is_one_kernel
    expected = lambda best, moves: functools.reduce(
        lambda x, _: step(np, x, moves), range(30), best
    )
    check(lambda xp, *arrays: loop(*arrays), *arrays, reference=expected)


@pytest.mark.parametrize("op", ["add", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_many_updates_of_a_small_array_meet_in_shared_memory(op, dtype):
    def expected(x, places, updates):
        {"add": np.add, "max": np.maximum}[op].at(x, places[places < 11], updates[places < 11])
        return x

    scatter = lambda xp, x, places, updates: getattr(x.at[places], op)(updates)
    arrays = (
        integers(5, 11, 3, dtype=dtype),
        integers(12, 30_001),
        integers(99, 30_001, 3, dtype=dtype),
    )
    check(scatter, *arrays, reference=expected, mentions=["__shared__"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_kernel_with_very_many_sines_calls_them(dtype):
    def settle(xp, x):
        for _ in range(40):
            x = (xp.sin(x) + xp.cos(x) + xp.tan(x / 4)) / 2
        return x

    check(settle, normal(300).astype(dtype), mentions=["called_sin(", "called_tan("])


def test_long_shifts_of_narrow_values():
    shifts = lambda xp, x, wide: (x.astype(np.int64) >> 32, x.astype(np.int64) >> wide)
    check(shifts, integers(200, 40, dtype=np.int8), integers(64, 40, dtype=np.int64))


def test_few_threads_prefetch_their_next_rows():
    def sums(xp, x):
        y = x - x.mean(1, keepdims=True)
        return y, (y * x).sum(0)

    check(sums, normal(30_011, 256), mentions=["prefetch("])


@pytest.mark.parametrize("octaves", [20, 70, 150])
def test_quotients_that_share_a_divisor_are_rounded_correctly(octaves):
    rng = np.random.default_rng(octaves)
    spread = lambda *shape: 2.0 ** rng.integers(-octaves, octaves, shape)
    with np.errstate(all="ignore"):
        x = (normal(4096, 1024) * spread(4096, 1024)).astype(np.float32)
        divisors = (rng.uniform(-0.2, 2, (4096, 1)) * spread(4096, 1)).astype(np.float32)
        divisors[:9, 0] = [0, -0.0, np.inf, np.nan, 47, 3, 1, 2 - 2.0**-23, 1 + 2.0**-23]
        x[:, :7], x[:, 8:9] = [0, -0.0, 1, 47, np.inf, np.nan, -0.0], divisors

        def bits(xp, x, y):
            quotients = x.astype(np.float32) / y.astype(np.float32)
            return xp.where(quotients == quotients, quotients, np.float32(7)).view(np.int32)

        check(bits, x, divisors, mentions=["divide<"])
        # Subnormal quotients, many of them halfway between two numbers.
        tiny = integers(1 << 16, 1024, 1024).view(np.float32) * np.float32([1, -1] * 512)
        check(bits, tiny, np.arange(1, 1025, dtype=np.float32)[:, None], mentions=["divide<"])


@needs_gpu
@pytest.mark.parametrize("width", [(), (8,)])
def test_a_deterministic_scatter_adds_in_order(width):
    places, updates = integers(7, 4000), normal(4000, *width)  # more would add in float64
    np.add.at(expected := np.zeros((7, *width), np.float32), places, updates)
    with ft.config.override("deterministic", True):
        got = ft.jit(lambda i, u: jnp.zeros((7, *width)).at[i].add(u))(places, updates)
    np.testing.assert_array_equal(np.asarray(got), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 33), np.float32),
        ((3, 4096), np.int8),
        ((2, 20_001), np.float32),
        ((5000,), np.float16),
        ((3, 9000), np.float64),
        ((700_001,), np.float32),
    ],
)
def test_sorting_is_stable_with_nan_last(shape, dtype):
    x = (30 * normal(*shape)).round().clip(-99, 99).astype(dtype)
    x.flat[::17] = np.nan if dtype != np.int8 else -128
    check(
        lambda xp, x: (xp.argsort(x, stable=True), xp.argsort(x.T, 0, stable=True)),
        x,
        mentions=["sort_by_digit"],
    )


def test_both_halves_of_a_wide_key_count():
    x = integers(9, 2, 500, dtype=np.int64) - 4 << 32 | integers(1 << 32, 2, 500, dtype=np.int64)
    check(lambda xp, x: xp.argsort(x, stable=True), x, mentions=["sort_by_digit"])


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [((300, 700), 9, np.float32), ((2, 50_001), 50, np.float16), ((40_000,), 900, np.int32)],
)
def test_top_k_gives_ties_to_the_lower_index(shape, count, dtype):
    check(
        lambda xp, x: lax.top_k(x, count)[1],
        (30 * normal(*shape)).round().astype(dtype),
        reference=lambda x: np.argsort(-x, stable=True)[..., :count],
        mentions=["select_least"],
    )


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 900_001), np.float32),
        ((2, 9001, 3), np.int32),
        ((3, 700, 45), np.float16),
        ((5000, 61), np.float64),
    ],
)
def test_running_totals(shape, dtype):
    def totals(xp, x):
        if xp is jnp:
            return x.cumsum(1), lax.cummax(x, 1, reverse=True)
        return x.cumsum(1), np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1]

    check(totals, (3 * normal(*shape) + 1).astype(dtype), mentions=["running_totals"])


def test_the_gradient_of_a_long_sort():
    x, weights = normal(100), normal(100, seed=1)
    slopes = lambda xp, x, weights: ft.grad(lambda x: jnp.sort(x) @ weights)(x)
    check(slopes, x, weights, reference=lambda x, weights: weights[x.argsort().argsort()])


def test_gather():
    check(lambda xp, table, rows: table[rows] + 1, normal(50, 64), integers(50, MANY // 64))


def test_indices_past_two_to_the_31():
    def last_marked(xp, step):
        place = lax.iota(jnp.int64, 2**31 + 1024)
        return jnp.where(place % 1000 == step, place, 0).max()

    check(last_marked, np.int64(600), reference=lambda step: 2_147_484_600)


MATMULS = {
    "plain": lambda xp, a, b: a[0] @ b[0],
    "transposed": lambda xp, a, b: b[0].T @ a[0].T,
    "sliced": lambda xp, a, b: a[1, 3:, 5:] @ b[2, 5:, :-1],
    "batched": lambda xp, a, b: a @ b,
    "broadcast": lambda xp, a, b: a[0] @ b,
    "vector": lambda xp, a, b: (a[0] @ b[0, :, 0], a[0, 0] @ b[0]),
}


@pytest.fixture(params=["own kernels", "cuBLAS"])
def any_size(request, monkeypatch):
    """Small products go each way."""
    if request.param == "cuBLAS":
        monkeypatch.setattr(epilogues, "is_small", lambda step, finishing: False)


@pytest.mark.parametrize("name", MATMULS)
def test_product_layouts(name, any_size):
    check(MATMULS[name], normal(3, 70, 90), normal(3, 90, 50))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64, np.int32])
def test_product_types(dtype, any_size):
    a, b = (3 * normal(64, 2000)).astype(dtype), (3 * normal(2000, 48)).astype(dtype)
    check(lambda xp, a, b: a @ b, a, b)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_deep_products_are_split_over_blocks(dtype, any_size):
    a, b = normal(3, 20_001, 24).astype(dtype), normal(3, 20_001, 40).astype(dtype)
    plan = plan_of(lambda a, b: a.mT @ b, a, b, device="cuda")
    assert any(step.parts > 1 for step in plan.steps if isinstance(step, Matmul))
    check(lambda xp, a, b: a.mT @ b, a, b)


def in_tf32(x):
    """Values on which tensor cores make no error."""
    return x.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("precision", ["float32", "tensorfloat32"])
@pytest.mark.parametrize(("m", "n", "k"), [(100, 25, 1000), (130, 1000, 25), (64, 96, 128)])
def test_small_products_run_the_work_that_follows(m, n, k, precision):
    def layers(xp, a, b, bias, turned_a, turned_b):
        return xp.tanh(a @ b / 32 + bias), (c := turned_a.T @ turned_b.T), c * bias

    operands = [in_tf32(normal(*shape)) for shape in [(m, k), (k, n), (n,), (k, m), (n, k)]]
    with ft.config.override("default_matmul_precision", precision):
        check(layers, *operands, mentions=["tanhf", "place / WIDTH"])


def test_a_product_does_not_finish_over_its_own_operand():
    def powers(xp, x, w):
        step = lambda _, x: xp.sin(x @ w)
        return lax.fori_loop(0, 2, step, x) if xp is jnp else step(1, step(0, x))

    check(powers, normal(700, 256), normal(256, 256) / 16)


def recurrence(xp, w, xs):
    def cell(h, x):
        h = xp.tanh(h @ w + x)
        return h, h.sum(1)

    if xp is jnp:
        return lax.scan(cell, jnp.zeros(xs.shape[1:]), xs)
    h, sums = np.zeros(xs.shape[1:]), []
    for x in xs:
        h, total = cell(h, x)
        sums.append(total)
    return h, np.stack(sums)


@pytest.mark.parametrize("length", [3, 173])
def test_a_counted_loop_of_products(length, any_size):
    check(recurrence, normal(64, 64) / 16, normal(length, 40, 64))


def test_a_loop_inside_each_thread():
    def decay(xp, rate):
        return lax.scan(lambda y, _: (y * rate, y), jnp.ones_like(rate), None, length=50)[1]

    rates = np.linspace(0.9, 1, 100, dtype=np.float32)
    check(decay, rates, reference=lambda rate: rate ** np.arange(50)[:, None])


@pytest.fixture(params=["conditional nodes", "older driver"])
def any_driver(request, monkeypatch):
    if request.param == "older driver":
        limits = driver.limits()._replace(has_conditional_nodes=False)
        monkeypatch.setattr(driver, "limits", lambda: limits)


@pytest.mark.parametrize("limit", [0.0, 1e6])
def test_branches_and_counted_loops_in_a_while_loop(limit, any_driver):
    def grow(xp, x, w):
        twice = lambda x: lax.fori_loop(0, 2, lambda _, x: x @ w, x)
        body = lambda s: (
            s[0] + 1,
            lax.switch(s[0] % 3, [twice, lambda x: x, lambda x: -2 * x], s[1]),
        )
        return lax.while_loop(lambda s: jnp.abs(s[1]).sum() < limit, body, (0, x))

    def expected(x, w):
        count = 0
        while np.abs(x).sum() < limit:
            count, x = count + 1, [x @ w @ w, x, -2 * x][count % 3]
        return count, x

    check(grow, normal(40, 64), normal(64, 64) / 8, reference=expected)


def test_library_calls_inside_loops():
    def shuffle(xp, x):
        step = lambda k, x: xp.cos(x * k) + abs(xp.linalg.eigvals(x)).max() / 20
        if xp is np:
            return step(2, step(1, step(0, x))) * 2
        return lax.fori_loop(0, 3, step, x) * 2

    check(shuffle, normal(6, 6) / 4)


def test_equal_kernels_share_a_launch():
    leaves = [normal(MANY, seed=seed) for seed in range(5)]
    check(lambda xp, *xs: [x * x for x in xs], *leaves * 8)


@dataclasses.dataclass(frozen=True)
class ScaleThenShift:
    """A routine of one kernel of each kind, with working memory between them."""

    size: int

    def reads_layout(self, position, layout):
        return False

    def parts(self, layouts):
        scale = """extern "C" __global__ void scale(const float* x, float by, float* y) {
          y[threadIdx.x] = by * x[threadIdx.x];
        }"""
        shift = """KERNEL(shift, 256, 2) {
          extern __shared__ float row[];
          row[20000 + threadIdx.x] = ((const float*)SLOT(inputs, 0))[threadIdx.x];
          __syncthreads();
          ((float*)SLOT(outputs, 1))[threadIdx.x] = row[20000 + (threadIdx.x + 1) % blockDim.x];
        }"""
        return [
            SourceLaunch(scale, "scale", (1,), (self.size,), [0, np.float32(3), 2]),
            SourceLaunch(shift, "shift", (1,), (self.size,), [2, 1], 90_000, indirect=True),
        ]


def test_a_routine_of_hand_written_kernels():
    def routine(x):
        return library_call(x, kernel=ScaleThenShift(x.size), types=(x.type, x.type))[0]

    expected = lambda x: 3 * np.roll(x, -1)
    check(lambda xp, x: routine(x), normal(200), reference=expected, mentions=["void scale"])
    jitted, inputs = ft.jit(routine), [normal(200, seed=seed) for seed in range(12)]
    assert_close([*map(jitted, [*map(jnp.asarray, inputs)])], [*map(expected, inputs)])


@pytest.fixture
def graphs_built(monkeypatch):
    built, original = [], driver.Executable
    monkeypatch.setattr(driver, "Executable", lambda *args: built.append(args) or original(*args))
    return built


@needs_gpu
@pytest.mark.parametrize("donated", [(), (0,)])
def test_new_addresses_stop_needing_new_graphs(graphs_built, donated, any_size):
    def step(xp, w, x):
        y = xp.tanh(x @ w)
        return w - 0.001 * (x.T @ y), y.sum(), y @ w

    jitted = ft.jit(lambda w, x: step(jnp, w, x), donate_argnums=donated)
    expected_w, kept, expected = normal(63, 63) / 8, [], []
    w = jnp.asarray(expected_w)
    for number in range(40):
        x = jnp.asarray(batch := normal(81, 63, seed=number))
        w, *others = jitted(w, x)
        expected_w, *expected_others = step(np, expected_w.astype(np.float64), batch)
        kept.append((x, others, [] if donated else w))  # so that no address comes back
        expected.append((batch, expected_others, [] if donated else expected_w))
    assert_close((w, kept), (expected_w, expected))
    assert 0 < len(graphs_built) <= 9


@needs_gpu
def test_threads_share_a_function():
    jitted = ft.jit(lambda x: softmax(jnp, x @ x.T).sum(0))
    inputs = [normal(64, 64, seed=seed) / 8 for seed in range(64)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        got = list(threads.map(jitted, inputs))
    assert_close(got, [softmax(np, x @ x.T).sum(0) for x in inputs])


@needs_gpu
def test_running_out_of_memory_is_survivable():
    rows = driver.limits().memory // 1024
    with pytest.raises(MemoryError, match=r"Cannot allocate [\d,]+ bytes .* are held"):
        ft.jit(lambda x: jnp.ones((rows, 1)) * x)(normal(1024))
    assert_close(ft.jit(lambda x: x + 1)(normal(3)), normal(3) + 1)


def test_no_value_in_memory_is_kept_across_a_barrier():
    source = """KERNEL(square, 64, 1) {
      float* x = (float*)SLOT(outputs, 0);
      const float before = x[0];
      __syncthreads();
      if (threadIdx.x == 0) x[0] = before * before;
      __syncthreads();
      x[1 + threadIdx.x] = x[0];
    }"""
    ptx = nvrtc._run_nvrtc(PRELUDE + source, ["-arch=compute_80", "--std=c++17"], "PTX")
    assert b"ld.global.f32" in ptx.rpartition(b"bar.sync")[2]


def test_the_runtime_kernels_compile():
    assert nvrtc.compile_source(PRELUDE + SUPPORT)


def test_a_failed_compilation_shows_the_log_and_the_source():
    with pytest.raises(RuntimeError, match=r'(?s)"missing" is undefined.*1  __global__ void k'):
        nvrtc.compile_source("__global__ void k() { missing(); }")


@pytest.mark.skipif(not why_cuda_is_unusable(), reason="there is a GPU")
def test_running_without_a_gpu_names_what_is_missing():
    with pytest.raises(DeviceError, match="compiled for CUDA, but"):
        driver.call("cuInit", 0)


class LastOfMany:
    """A routine that copies one element, and whose kernel names the operand 5000 times."""

    def reads_layout(self, position, layout):
        return False

    def parts(self, layouts):
        source = """KERNEL(last, 1, 5001) {
          *(float*)SLOT(outputs, 5000) = *(const float*)SLOT(inputs, 4999);
        }"""
        return [SourceLaunch(source, "last", (1,), (1,), [0] * 5000 + [1], indirect=True)]


def test_a_kernel_with_more_buffers_than_its_parameters_hold():
    copy = lambda x: library_call(x, kernel=LastOfMany(), types=(x.type,))[0]
    check(lambda xp, x: copy(x), normal(1), reference=lambda x: x)
    jitted, inputs = ft.jit(copy), [jnp.full(1, float(number)) for number in range(12)]
    assert_close([*map(jitted, inputs)], inputs)  # by now, their addresses go through a table


def test_a_loop_with_too_many_carries_for_one_kernel():
    step = lambda _, xs: [x * 3 + 1 for x in xs]
    function = lambda xp, *xs: lax.fori_loop(0, 100, step, list(xs))
    reference = lambda *xs: functools.reduce(lambda xs, n: step(n, xs), range(100), xs)
    check(function, *integers(9, 300, 1), reference=reference, mentions=["blockIdx.y"])

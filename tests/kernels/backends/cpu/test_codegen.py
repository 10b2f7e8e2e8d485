"""Each special form of the vector emitter, at sizes that reach it, against float64 NumPy."""

import functools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.special as sp

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.ir.plan import HostCall, Matmul, all_steps
from functrace.kernels.runtime import executable
from tests.support.arrays import normal
from tests.support.backends import calls_back, emitting, plan_of


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"):
        yield


def check(function, oracle, *arrays):
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    found, expected = ft.tree.leaves(ft.jit(function)(*arrays)), ft.tree.leaves(oracle(*wide))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=2e-6 * np.abs(y).max())


def check_with_either(function, *arrays):
    check(lambda *a: function(jnp, *a), lambda *a: function(np, *a), *arrays)


@pytest.mark.parametrize(
    "m, k, n", [(7, 33, 5), (130, 450, 37), (9, 300, 301), (61, 5000, 13), (200, 131, 260)]
)
def test_products_in_every_orientation(m, k, n):
    def products(xp, a, b, turned_a, turned_b):
        return a @ b, turned_a.T @ b, a @ turned_b.T, (turned_a.T @ turned_b.T)[:, 1::2]

    check_with_either(products, normal(m, k), normal(k, n), normal(k, m), normal(n, k))


def test_product_with_nested_rows_and_columns():
    subscripts = "akbl,kln->abn"
    check_with_either(
        lambda xp, *a: xp.einsum(subscripts, *a), normal(5, 7, 9, 12), normal(7, 12, 19)
    )


def test_convolution_stores_no_patches():
    x, w = normal(3, 40, 41, 8), normal(5, 5, 8, 6)
    conv = lambda x, w: lax.conv_general_dilated(
        x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    filters = lambda x, w: [scipy.signal.correlate(x, w[None, ..., k], "valid") for k in range(6)]
    check(conv, lambda x, w: np.concatenate(filters(x, w), -1), x, w)
    assert plan_of(conv, x, w).scratch_size < x.nbytes


def test_only_the_columns_that_are_read_are_multiplied():
    steps = all_steps(plan_of(lambda a, b: (a @ b)[:, 30:], normal(40, 50), normal(50, 70)).steps)
    assert [step.n for step in steps if isinstance(step, Matmul)] == [40]


@pytest.mark.parametrize("shape", [(1, 37, 53), (3, 16, 129), (2, 100, 17)])
def test_transposes_and_edges(shape):
    def moved(xp, x):
        padded = xp.pad(x.swapaxes(1, 2), ((0, 0), (2, 1), (1, 3)))
        return x.swapaxes(1, 2) * 2, padded, xp.roll(x, 3, 2) - xp.roll(x, (-1, -2), (1, 2))

    check_with_either(moved, normal(*shape))


@pytest.mark.parametrize("rows, width", [(1, 300), (13, 9), (37, 23), (3001, 123), (20, 1001)])
def test_rows_that_are_kept_or_run_by_lane(rows, width):
    def function(x, w):
        return ft.nn.softmax(x), jnp.tanh(x @ w) @ x, (x * x).argmax(1), ft.nn.softmax(x @ w)

    def oracle(x, w):
        return sp.softmax(x, 1), np.tanh(x @ w) @ x, (x * x).argmax(1), sp.softmax(x @ w)

    check(function, oracle, normal(rows, width), normal(width) / np.float32(width))


@pytest.mark.parametrize("length", [9_000, 30_011, 70_000])
def test_split_sum_in_a_kernel_that_has_a_single_row(length):
    def step(xp, x, y):
        z = x - x.max() / (y * y).sum() * y
        return z, (z * z).sum()

    check_with_either(step, normal(length), normal(length, 1)[:, 0])


def test_conflicting_updates_keep_their_order():
    places = np.random.default_rng(0).integers(0, 60, 1003).astype(np.int32)

    def function(x, places):
        target = jnp.zeros(50).at[places]
        return target.add(x * x[places]), target.set(x * x[places])

    def oracle(x, places):
        last = np.zeros(60)
        last[places] = x * x[places]
        return np.bincount(places, x * x[places])[:50], last[:50]

    check(function, oracle, normal(1003), places)


@pytest.mark.parametrize("steps, reverse", [(8, False), (11, True)])
def test_stencil_loop(steps, reverse):
    inner = lambda u, gain: gain * (u[2:, 1:-1] + u[1:-1, :-2])

    def function(u, gains):
        step = lambda u, gain: (u.at[1:-1, 1:-1].set(inner(u, gain)), u[5, 5])
        return lax.scan(step, u, gains, reverse=reverse)

    def oracle(u, gains):
        seen = np.zeros(steps)
        for k in range(steps)[:: -1 if reverse else 1]:
            seen[k], u[1:-1, 1:-1] = u[5, 5], inner(u, gains[k])
        return u, seen

    check(function, oracle, normal(41, 67), normal(steps))


def test_long_argsort_is_stable_with_nan_last():
    x = np.round(normal(3, 700))
    x[0, ::7], x[1, ::5], x[2, ::3] = np.nan, -np.nan, -np.inf
    for keys in x, x.T, (9 * normal(700)).astype(np.int32), x.view(np.uint32):
        axis = int(np.argmax(keys.shape))
        np.testing.assert_array_equal(
            jnp.argsort(keys, axis), np.argsort(keys, axis, kind="stable")
        )


def test_a_remembered_program_needs_no_plan_and_reads_its_own_constants(monkeypatch):
    def summed(table, zero):
        step = lambda total, row: (total + (row @ jnp.asarray(table)).sum(), None)
        return ft.jit(lambda x: (lax.scan(step, 0.0, x)[0], 1 / (x[0, 0, 0] ** 2 * zero)))

    x, table = normal(5, 30, 40), normal(40, 20)
    summed(table, 0.0)(x)
    assert summed(table, -0.0)(x)[1] == -np.inf
    monkeypatch.setattr(executable, "compile_to_plan", None)
    total, infinity = summed(table + 1, 0.0)(x)
    assert infinity == np.inf
    np.testing.assert_allclose(total, (x @ (table + 1.0).astype(float)).sum(), rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it turns off a feature of x86")
def test_a_processor_without_vectors_gets_numba_and_a_warning():
    script = "import functrace as ft; print(ft.jit(lambda x: x * 3)(ft.numpy.arange(3)))"
    settings = {"FUNCTRACE_CPU_FEATURES": "-avx512f,-avx2", "FUNCTRACE_DEVICE": "cpu"}
    settings |= {"FUNCTRACE_CPU_CODE": "simd", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stdout == "[0 3 6]\n"
    assert "neither AVX2 nor NEON" in done.stderr


@pytest.mark.parametrize("size, columns", [(5, 1), (23, 7), (70, 45)])
def test_middling_factorizations_need_no_library(size, columns):
    def function(a, b):
        definite = jnp.tril(a @ a.mT + size * jnp.eye(size)) + jnp.triu(a * np.nan, 1)
        factor = lax.linalg.cholesky(definite, symmetrize_input=False)
        solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)
        return factor, solve(factor, b), solve(factor, b, transpose_a=True)

    def oracle(a, b):
        factor = np.linalg.cholesky(a @ a.mT + size * np.eye(size))
        return factor, np.linalg.solve(factor, b), np.linalg.solve(factor.mT, b)

    a, b = normal(3, size, size), normal(3, size, columns)
    check(function, oracle, a, b)
    assert not any(isinstance(step, HostCall) for step in plan_of(function, a, b).steps)
    assert np.isnan(ft.jit(jnp.linalg.cholesky)(-a @ a.mT)[:, -1]).all()


@pytest.mark.parametrize("shape", [(9, 9), (40, 17), (6, 33)])
def test_middling_lu_agrees_with_lapack(shape):
    a = normal(*shape).astype(np.float64)
    a[:, 2] = 0
    with ft.enable_x64():
        factors, pivots, order = ft.jit(lax.linalg.lu)(a)
    expected, swaps, _ = scipy.linalg.lapack.dgetrf(a)
    np.testing.assert_allclose(factors, expected, atol=1e-12)
    np.testing.assert_array_equal(pivots, swaps)
    np.testing.assert_array_equal(order, np.argsort(scipy.linalg.lu(a, p_indices=True)[0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_sorting_and_selecting(dtype):
    x = np.round(5 * normal(3, 301)).astype(dtype)
    if dtype != np.int8:
        x[0, ::9], x[1] = np.nan, np.sort(x[1])
    with ft.enable_x64():
        function = lambda x: (jnp.argsort(x.T, 0).T, lax.top_k(x, 2)[1], lax.top_k(x, 45)[1])
        found = ft.jit(function)(x)
    falling = np.argsort(-np.nan_to_num(x.astype(float), nan=np.inf), kind="stable")
    for places, expected in zip(
        found, [np.argsort(x, kind="stable"), falling[:, :2], falling[:, :45]]
    ):
        np.testing.assert_array_equal(places, expected)


@pytest.mark.parametrize("shape, dtype", [((5, 40), "f2"), ((2, 5000), "i8"), ((2, 70_000), "f4")])
def test_sorting_rows_of_any_length_is_stable(shape, dtype):
    x = np.round(300 * normal(*shape)).astype(dtype)
    with ft.enable_x64():
        compiled = ft.jit(jnp.argsort).lower(x).compile()
        np.testing.assert_array_equal(compiled(x), np.argsort(x, kind="stable"))
    assert not calls_back(compiled)


@pytest.mark.parametrize("width", [16, 37])
def test_rows_added_out_of_range_are_dropped_whole(width):
    table, rows = normal(50, width), normal(400, width)
    places = np.random.default_rng(0).integers(0, 70, 400).astype(np.int32)
    expected, kept = table.astype(np.float64), places < 50
    np.add.at(expected, places[kept], rows[kept])
    found = ft.jit(lambda table, places, rows: table.at[places].add(rows))(table, places, rows)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_many_branches_and_loops_make_no_long_function():
    def function(xp, cond, loop, x):
        for step in range(40):
            x = cond(x[0, 0] > 0, lambda x: x - 0.7, lambda x: x + 0.4, x)
            x = loop(0, 3, lambda _, x: xp.tanh(x @ x.T / 64) - 0.3, x) + step % 3
        return x

    def longest(repeats):
        whole = lambda x: functools.reduce(lambda x, _: bound(x), range(repeats), x)
        text = ft.jit(whole).lower(x).compile().as_text()
        bodies = text.split("\ndefine ")
        return max(body.count("\n") for body in bodies if "@kernel" not in body.split("\n")[0])

    x, bound = normal(16, 16), functools.partial(function, jnp, lax.cond, lax.fori_loop)
    cond = lambda flag, yes, no, x: (yes if flag else no)(x)
    loop = lambda start, stop, body, x: body(0, body(0, body(0, x)))
    np.testing.assert_allclose(ft.jit(bound)(x), function(np, cond, loop, x.astype(float)), 1e-5)
    assert longest(2) < 1.2 * longest(1)


def test_an_error_stops_a_long_program_at_once():
    seen = []

    def note(number):
        seen.append(int(number))
        if len(seen) == 45:
            raise ZeroDivisionError

    def one_pass(_, x):
        for number in range(40):
            ft.debug.callback(note, x + number)
        return x

    with pytest.raises(ZeroDivisionError):
        ft.jit(lambda x: one_pass(0, lax.fori_loop(0, 3, one_pass, x)))(0)
    assert seen == [*range(40), *range(5)]


@pytest.mark.parametrize("dtype, length", [(bool, 43), (np.int16, 9), (np.float32, 64)])
def test_spaced_and_padded_loads_of_narrow_types(dtype, length):
    def spaced(xp, x):
        padded = xp.pad(x, 3)
        parts = x[::3], x[1:], padded[::2], padded, xp.stack([x, x[::-1], x], -1)
        return [part.astype(np.float32) + 1 for part in parts[:4]] + [parts[4]]

    x = (np.arange(length) * 7 % 5).astype(dtype)
    with ft.config.override("check_memory", True):
        for found, expected in zip(ft.jit(functools.partial(spaced, jnp))(x), spaced(np, x)):
            np.testing.assert_array_equal(found, expected)


def test_a_long_sum_stays_accurate_when_its_rows_take_the_lanes(cpu_code):
    sums = ft.jit(lambda scales, x: (x * (1 + scales[:, None])).sum(1))
    found = sums(np.zeros(304, np.float32), np.full(30_011, 0.1, np.float32))
    np.testing.assert_allclose(found, 30_011 * float(np.float32(0.1)), rtol=4e-5)

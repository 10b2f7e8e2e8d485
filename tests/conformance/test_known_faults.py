# ruff: noqa: B023
"""Kinds of fault publicly reported against systems like this one, each with its right answer.

Each test stands for its whole kind, and runs on both CPU emitters or on the GPU.
"""

import math

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp

F32, I32 = np.float32, np.int32
INF, NAN = math.inf, math.nan


ON_NUMBA = pytest.param("numba", marks=pytest.mark.rotating(3))


@pytest.fixture(autouse=True, params=["simd", *[ON_NUMBA] * (ft.default_backend() == "cpu")])
def emitter(request):
    with ft.config.override("cpu_code", request.param):
        yield


def _close(got, want, rtol=1e-5, atol=0.0):
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=rtol, atol=atol)


def _same(got, want, dtype=None):
    """Exact equality; NaN matches NaN."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    assert dtype is None or got.dtype == dtype, f"dtype {got.dtype}, expected {np.dtype(dtype)}"
    np.testing.assert_array_equal(got, want)


def _both(f):
    """The function run op by op, then compiled."""
    return f, ft.jit(f)


def _ramp(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype=F32).reshape(shape)


def test_pow_mixed_partials():
    """Both mixed partials of b**e at e = 0 equal 1/b."""
    for first, second in (0, 1), (1, 0):
        for f in _both(ft.grad(ft.grad(jnp.power, first), second)):
            _close(f(5.0, 0.0), 0.2)


def test_product_grad_with_zeros():
    """Gradients of prod and cumprod stay right when one or two factors are zero."""
    rows = np.array([[3, 0, 5, 2], [0, 4, 0, 6], [2, 3, 4, 5]], F32)

    def others(r, i, stop):
        return np.prod(np.delete(r[:stop], i))

    for f in _both(ft.grad(lambda a: jnp.prod(a, axis=1).sum())):
        _close(f(jnp.array(rows)), [[others(r, i, 4) for i in range(4)] for r in rows])
    want = [[sum(others(r, i, n) for n in range(i + 1, 5)) for i in range(4)] for r in rows]
    _close(ft.jit(ft.grad(lambda a: jnp.cumprod(a, axis=1).sum()))(rows), want)


def test_expm1_grad_in_tail():
    """The slope of expm1 far to the left is exp(x), not the 0 that result + 1 rounds to."""
    for f in _both(ft.grad(jnp.expm1)):
        _close(f(-25.0), math.exp(-25.0))


def test_divide_grad_extreme_scale():
    """d(a/b)/db is representable, and must be found, when b*b under- or overflows."""
    for f in _both(ft.grad(lambda a, b: a / b, 1)):
        _close(f(2e-24, 1e-24), -2e24)
        _close(f(2e24, 1e24), -2e-24)


def test_nested_derivative_closure():
    """An inner derivative must not pick up the perturbation of a variable it closes over."""

    def forward(f):
        return lambda t: ft.jvp(f, (t,), (jnp.ones_like(t),))[1]

    for outer in ft.grad, forward:
        for inner in ft.grad, forward:
            # d/dv (u*v*v + u) at v = u is 2u^2, so the outer function is 2u^3.
            for f in _both(outer(lambda u: u * inner(lambda v: u * v * v + u)(u))):
                _close(f(jnp.array(3.0)), 54.0)


def test_custom_vjp_closure_over_batch():
    """A custom_vjp function may close over a vmapped value while its own argument is unmapped."""

    def scaled(gain, t):
        op = ft.custom_vjp(lambda u: gain * u)
        op.defvjp(lambda u: (gain * u, None), lambda _, ct: (10.0 * gain * ct,))
        return op(t)

    gains = jnp.array([1.0, 2.0, 4.0])
    for f in _both(ft.vmap(scaled, (0, None))):
        _close(f(gains, 3.0), [3, 6, 12])
    for f in _both(ft.vmap(ft.grad(scaled, 1), (0, None))):
        _close(f(gains, 3.0), [10, 20, 40])


def test_vmap_scatter_any_axis():
    """An indexed add with repeated indices is right whichever axis of the target is mapped."""
    base, rows = _ramp(3, 3, 3), np.array([2, 0, 2], I32)  # equal sizes: a mix-up raises nothing
    extra = 100 * _ramp(3, 3)
    for axis in range(3):
        want = np.moveaxis(base, axis, 0).copy()
        for item in want:
            np.add.at(item, rows, extra)
        for f in _both(ft.vmap(lambda a: a.at[rows].add(extra), in_axes=axis)):
            _same(f(jnp.array(base)), want)


def test_vmap_cond_untaken_nan():
    """NaN from the branch a lane does not take stays out of gradients, a shared one's too."""

    def lane(w, t):
        return ft.lax.cond(t > 0, lambda: jnp.sqrt(w * t), lambda: w * t)

    total = ft.grad(lambda w, ts: ft.vmap(lane, (None, 0))(w, ts).sum(), (0, 1))
    for f in _both(total):
        dw, dts = f(4.0, jnp.array([9.0, -2.0, 0.0]))
        _close(dw, 0.75 - 2.0)
        _close(dts, [1 / 3, 4, 4])


def test_static_arg_type_in_cache_key():
    """Static True, 1 and 1.0 compare equal in Python but must compile separately."""
    f = ft.jit(lambda mask, k: mask * k, static_argnums=1)
    mask = jnp.array([True, False])
    for k, dtype in (1, I32), (1.0, F32), (True, np.bool_), (1, I32):
        _same(f(mask, k), [1, 0], dtype)


def test_negative_zero_constant():
    """The literals 0.0 and -0.0 stay distinct within one kernel and across kernels."""
    x = jnp.array([2.0, -2.0])
    plus, minus = ft.jit(lambda v: (v / 0.0, v / -0.0))(x)
    _same(plus, [INF, -INF])
    _same(minus, [-INF, INF])
    for zero, want in (0.0, [2, 2]), (-0.0, [-2, -2]):
        _same(ft.jit(lambda v: jnp.copysign(v, zero))(x), want)


def test_identities_keep_nan():
    """x*0, x-x, x/x and x==x are not constants when x may be NaN, infinite or zero."""
    x = np.array([NAN, INF, -INF, 0.0, 1.5], F32)

    def four(v):
        return v * 0, v - v, v / v, v == v

    with np.errstate(all="ignore"):
        wants = four(x)
    for got, want in zip(ft.jit(four)(x), wants):
        _same(got, want)


def test_scaled_softmax_large_logits():
    """softmax(c * x) is one-hot for huge finite logits; an FMA for c*x - max breaks it."""
    x = np.array([[3e11, 1e11, -2e11], [5e12, 7e12, 6e12], [-9e13, -8e13, -4e13]], F32)
    for f in _both(lambda v: ft.nn.softmax(v * 0.3, axis=-1)):
        _close(f(jnp.array(x)), np.eye(3), atol=1e-6)


def test_integer_division_floors():
    """// and % follow Python for all signs, with array or literal divisors, and at the limits."""
    top = [-9, 9, -9, 9, -8, 0, 2**31 - 1, -(2**31)]
    low = [4, -4, -4, 4, 4, -5, -2, 3]
    for f in _both(lambda a, b: (a // b, a % b, a // 4, a % -4)):
        got = f(jnp.array(top), jnp.array(low))
        want = zip(*[(a // b, a % b, a // 4, a % -4) for a, b in zip(top, low)])
        for g, w in zip(got, want):
            _same(g, w, I32)


def test_int_min_by_minus_one():
    """INT_MIN % -1 is 0 and INT_MIN // -1 wraps; neither may trap and kill the process."""
    for f in _both(lambda a, b: (a % b, a // b)):
        rem, quo = f(jnp.array([-(2**31), 11]), jnp.array([-1, -1]))
        _same(rem, [0, 0], I32)
        _same(quo, [-(2**31), -11], I32)


def test_shift_past_width():
    """Shifting by the bit width or more clears the value, or fills it with its sign."""
    counts = [0, 1, 31, 32, 33, 64, 65]
    for value, dtype in (-77, I32), (0x80000005, np.uint32):
        left = np.array([(value << n) % 2**32 for n in counts], np.uint32).view(dtype)
        for f in _both(lambda v, n: (v << n, v >> n)):
            got = f(jnp.array(np.full(7, value, dtype)), jnp.array(np.array(counts, dtype)))
            _same(got[0], left, dtype)
            _same(got[1], [value >> n for n in counts], dtype)


def test_fused_intermediates_keep_width():
    """Intermediates inside a fused kernel wrap or round at their own dtype, not at a wider one."""

    def fused(byte, word, real):
        return (byte + byte).astype(I32), -byte > 9, (word + word) // 4, (real + 1.0) > real

    got = ft.jit(fused)(
        np.array([200, 3], np.uint8), np.array([2**30 + 8, 6], I32), np.array([2.0**24, 5], F32)
    )
    for g, want in zip(got, ([144, 6], [True, True], [-(2**29) + 4, 3], [False, True])):
        _same(g, want)


def test_python_scalar_stays_weak():
    """A Python scalar, even passed through jit and abs, does not widen the array it meets."""
    for f in _both(lambda v, k: v * abs(k)):
        _same(f(jnp.array(np.array([3, 5], np.int8)), -2), [6, 10], np.int8)
        _same(f(jnp.array([3.0, 5.0]), -2.0), [6, 10], F32)
        _same(f(jnp.array([3, 5]), -0.5), [1.5, 2.5], F32)


def test_long_float32_sum():
    """Float32 sums of a million terms stay accurate along either axis (a plain loop is 1 % off)."""
    n, item = 1 << 20, F32(0.7)
    x = np.full((n, 2), item)
    for f in _both(lambda a, b: (a.sum(), a.mean(axis=0), b.sum(axis=1))):
        whole, down, across = f(jnp.array(x), jnp.array(x.reshape(2, n)))
        _close(whole, 2 * n * float(item), rtol=1e-4)
        _close(down, [item] * 2, rtol=1e-4)
        _close(across, [n * float(item)] * 2, rtol=1e-4)


def test_extrema_report_nan():
    """max, min and maximum return NaN, and argmax and argmin its position, wherever it sits."""
    x = np.tile(np.linspace(-1, 1, 37, dtype=F32), (3, 1))
    x[[0, 1, 2], [0, 17, 36]] = NAN

    def extrema(xp, a):
        return (
            xp.max(a, axis=1),
            xp.min(a, axis=1),
            xp.argmax(a, axis=1),
            xp.argmin(a, axis=1),
            xp.maximum(a, 0.0),
            xp.maximum(0.0, a),
        )

    for f in _both(lambda a: extrema(jnp, a)):
        for got, want in zip(f(x), extrema(np, x)):
            _same(got, want)


def test_strided_views():
    """One compiled function is right for reversed, transposed, stepped and broadcast views."""

    def flip_write(v):
        return jnp.zeros_like(v).at[::-1].set(3.0 * v[:, ::-1] + v)

    f, big = ft.jit(flip_write), _ramp(8, 8)
    for view in (
        _ramp(4, 4),
        big[:4, :4].T,
        big[::-2, ::-2],
        big[1::2, 2:6],
        np.asfortranarray(big[4:, 4:]),
        np.broadcast_to(big[0, :4], (4, 4)),
    ):
        _same(f(view), (3 * view[:, ::-1] + view)[::-1])


def test_shifted_self_update():
    """Writing a shifted or rolled part of an array into itself reads the old values."""
    x = _ramp(6, 5)
    y = 2 * x

    def slide(v):
        v = v * 2
        return v.at[1:].set(v[:-1])

    def spin(v):
        v = v * 2
        return v.at[3].set(jnp.roll(v[3], 2))

    _same(ft.jit(slide)(x), y[[0, 0, 1, 2, 3, 4]])
    _same(ft.jit(spin)(x), np.vstack([y[:3], np.roll(y[3], 2), y[4:]]))


def test_nested_dynamic_slice_clamps():
    """Each of two stacked dynamic slices clamps its own start before the offsets are combined."""

    def window(v, i, j):
        return ft.lax.dynamic_slice(ft.lax.dynamic_slice(v, (i,), (6,)), (j,), (2,))

    x = _ramp(12)
    for f in _both(window):
        for i, j in (1, 2), (1, 9), (9, 1):
            start = min(i, 6) + min(j, 4)
            _same(f(x, I32(i), I32(j)), x[start : start + 2])


def test_jit_results_are_not_recycled():
    """Results kept from earlier calls are not overwritten by later calls of the same function."""
    f = ft.jit(lambda v: (v * v, v.sum()))
    kept = [f(jnp.full(4, float(k))) for k in range(5)]
    for k, (square, total) in enumerate(kept):
        _same(square, [k * k] * 4)
        _same(total, 4 * k)

"""Primitives that are defined as JAX's users define them, by assignment to tables of rules."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace._src import dispatch, traceback_util
from functrace._src.ad_util import stop_gradient_p
from functrace._src.lib.mlir.dialects import hlo
from functrace.core import ShapedArray
from functrace.extend.core import Primitive, find_top_trace, mapped_aval, unmapped_aval
from functrace.interpreters import ad, batching, mlir

X, Y = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def primitive(impl, abstract_eval=lambda x, *others, **params: x):
    made = Primitive("mine")
    made.def_impl(impl)
    made.def_abstract_eval(abstract_eval)
    return made


def fused_multiply_add():
    fma = primitive(lambda x, y, z: np.asarray(x) * np.asarray(y) + np.asarray(z))

    def jvp(primals, tangents):
        (x, y, _), (dx, dy, dz) = primals, map(ad.instantiate_zeros, tangents)
        return fma.bind(*primals), fma.bind(dx, y, fma.bind(x, dy, dz))

    def transpose(ct, x, y, z):
        if ad.is_undefined_primal(x):
            return fma.bind(ct, y, jnp.zeros(x.aval.shape)), None, ct
        return ad.Zero(x.aval), fma.bind(x, ct, jnp.zeros(y.aval.shape)), ct

    ad.primitive_jvps[fma], ad.primitive_transposes[fma] = jvp, transpose
    batching.defvectorized(fma)
    return fma


def test_a_primitive_has_every_transform():
    fma = fused_multiply_add()
    f = lambda x, y: fma.bind(x, x, y)
    close(ft.jvp(f, (X, Y), (Y, X))[1], 2 * X * Y + X)
    close(ft.vmap(ft.grad(f), (0, None))(X[0], 1.0), 2 * X[0])
    close(ft.vmap(f, (1, 0))(X.T, Y), X * X + Y)
    assert ft.grad(ft.grad(f))(3.0, 1.0) == 2


def test_a_lowering_replaces_the_impl_under_jit():
    fma = primitive(lambda *operands: pytest.fail("The impl ran."))
    rule = lambda context, x, y, z: [hlo.AddOp(hlo.MulOp(x, y), z).result]
    mlir.register_lowering(fma, rule, platform="cpu")
    close(ft.jit(fma.bind)(X, Y, X), X * Y + X)
    with pytest.raises(NotImplementedError, match=r"hlo\.FftOp"):
        hlo.FftOp(X)


def test_multiple_results_with_a_zero_cotangent():
    pair = primitive(lambda x, by: dispatch.apply_primitive(pair, x, by=by), lambda x, by: [x, x])
    pair.multiple_results, seen = True, []
    mlir.register_lowering(pair, mlir.lower_fun(lambda x, by: (x, by * x)))

    def transpose(cts, by):
        seen.append([type(ct) is ad.Zero for ct in cts])
        return [ad.add_tangents(cts[0], by * ad.instantiate_zeros(cts[1]))]

    ad.deflinear(pair, transpose)
    close(ft.grad(lambda x: pair.bind(x, by=3)[1].sum())(X), np.full_like(X, 3))
    assert seen == [[True, False]]


def test_rules_by_operand():
    power = primitive(lambda x, n: x**n)
    ad.defjvp2(power, lambda t, out, x, n: t * n * out / x, None)
    assert ft.grad(power.bind, (0, 1))(2.0, 3.0) == (12, 0)
    outer = primitive(jnp.outer, lambda x, y: x.update(shape=x.shape + y.shape))
    ad.defbilinear(outer, lambda ct, x, y: ct @ y, lambda ct, x, y: x @ ct)
    by_x, by_y = ft.vjp(outer.bind, X[:, 0], X[0])[1](jnp.asarray(Y))
    close(by_x, Y @ X[0])
    close(by_y, X[:, 0] @ Y)


def test_the_kinds_of_batching_rule():
    named, fancy = primitive(lambda x: x), primitive(lambda x: x)
    rule = lambda size, name, _, xs, axes: (xs[0].sum(axes[0]) * size * len(name), None)
    batching.axis_primitive_batchers[named] = rule
    close(ft.vmap(named.bind, 1, None, "ab")(X), 8 * X.sum(1))
    batching.fancy_primitive_batchers[fancy] = lambda axis, xs, axes: (xs[0].T * axis.size, 1)
    close(ft.vmap(fancy.bind)(X), 3 * X)

    shaped = lambda x, y: x.update(shape=np.broadcast_shapes(x.shape, y.shape))
    add = primitive(lambda x, y: x + y, shaped)
    batching.defbroadcasting(add)
    close(ft.vmap(add.bind, (0, None))(X[:, 0], Y), X[:, :1, None] + Y)
    reduced = lambda x, axes: x.update(shape=np.delete(x.shape, axes))
    total = primitive(lambda x, axes: x.sum(axes), reduced)
    batching.defreducer(total)
    close(ft.vmap(lambda x: total.bind(x, axes=(0,)), 1)(X), X.sum(0))


def test_zeros_pass_through_vmap():
    zero = ad.Zero(ShapedArray((2,), np.float32))
    assert ft.vmap(lambda x, zero: zero)(X, zero).aval is zero.aval
    assert ad.Zero.from_primal_value(3).instantiate().dtype == ft.float0


def test_rules_can_be_read_and_given_to_built_in_primitives():
    rule = lambda ct, x: (2 * ct,)
    ad.primitive_transposes[stop_gradient_p] = rule
    try:
        assert ad.primitive_transposes[stop_gradient_p] is rule
        assert ft.linear_transpose(lax.stop_gradient, 1.0)(3.0) == (6,)
    finally:
        del ad.primitive_transposes[stop_gradient_p]
    value, tangent = ad.primitive_jvps[stop_gradient_p]([X], [Y])
    assert type(tangent) is ad.Zero and np.array_equal(value, X)
    assert batching.primitive_batchers[stop_gradient_p]([X], [1])[0].shape == (4, 3)


def test_the_rules_of_jaxs_primitives_take_its_parameters():
    close(ad.primitive_jvps[lax.integer_pow_p]([X], [Y], y=3)[1], 3 * X**2 * Y)
    linear = ad.UndefinedPrimal(ShapedArray(X.shape, X.dtype))
    close(ad.primitive_transposes[lax.transpose_p](Y.T, linear, permutation=(1, 0))[0], Y)
    total, axis = batching.primitive_batchers[lax.reduce_sum_p]([X], [1], axes=(0,))
    close(total, X.sum(0))
    assert axis == 0 and lax.sin_p not in ad.primitive_transposes


def test_an_effectful_primitive_runs_although_unused():
    log, noisy = [], Primitive("noisy")
    noisy.def_impl(lambda x: log.append(float(x)) or x)
    noisy.def_effectful_abstract_eval(lambda x: (x, {"log"}))
    ft.jit(lambda x: (noisy.bind(x), noisy.bind(x), x)[2])(1.0).block_until_ready()
    assert log == [1, 1]


def test_a_tracers_kind_follows_what_it_was_computed_from():
    def differentiated(x):
        values = [x, jnp.sin(x), jnp.ones(3), lax.stop_gradient(x), (x > 0) * 1.0, 2.0]
        assert [isinstance(v, ad.JVPTracer) for v in values] == [True] * 2 + [False] * 4
        assert isinstance(x + values[2], ad.JVPTracer) and not isinstance(x, batching.BatchTracer)
        assert x._trace.main is find_top_trace([x]).main
        return x

    def mapped(x):
        assert isinstance(x > 0, batching.BatchTracer) and not isinstance(x, ad.JVPTracer)
        assert not isinstance(jnp.ones(3), batching.BatchTracer)
        return ft.jvp(differentiated, (x,), (x,))[1]

    close(ft.vmap(mapped)(X[0]), X[0])


def test_types_gain_and_lose_an_axis():
    aval = jnp.asarray(X).aval
    assert mapped_aval(4, 1, aval) is ShapedArray((3,), np.float32)
    assert unmapped_aval(5, 1, aval).str_short(short_dtypes=True) == "f32[3,5,4]"


def test_excluded_files_leave_a_traceback():
    library = {}
    exec(compile("def call(f): f()", "/library/inner.py", "exec"), library)
    call = traceback_util.api_boundary(library["call"])
    traceback_util.register_exclusion("/library")
    try:
        with (
            ft.config.override("traceback_filtering", "auto"),
            pytest.raises(ZeroDivisionError) as caught,
        ):
            call(lambda: 1 / 0)
    finally:
        traceback_util._exclude_paths.remove("/library")
    assert [entry.name for entry in caught.traceback[1:]] == ["<lambda>"]


def test_a_tracers_kind_is_followed_through_calls():
    def differentiated(x):
        results = ft.jit(lambda x, y: (2 * x, 2 * y))(x, jnp.ones(()))
        assert [isinstance(v, ad.JVPTracer) for v in results] == [True, False]
        return results[0]

    assert ft.grad(differentiated)(1.0) == 2


def test_an_interpreter_can_call_the_impl():
    close(ft.jit(primitive(jnp.sin).impl)(X), np.sin(X))

"""Closed programs: their parts, evaluating them, changing them and building them by hand."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core import ShapedArray, eval_jaxpr
from functrace.extend import core, linear_util
from functrace.extend.core import primitives
from functrace.interpreters import partial_eval as pe
from tests.support.interpreters import names_in, rebound

X = np.array([0.5, -1.0, 2.0], np.float32)
VECTOR = ShapedArray((3,), np.dtype("float32"))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_captures_are_constants_and_numbers_are_literals():
    weights, scale = jnp.arange(3.0), 2.0
    closed, shape = ft.make_jaxpr(lambda x: x * weights * scale, return_shape=True)(X)
    assert closed.in_avals == closed.out_avals == [VECTOR] and shape.shape == (3,)
    assert [x is weights for x in closed.literals] == [True] and not closed.effects
    assert closed.eqns[0].invars == [*closed.jaxpr.invars, *closed.jaxpr.constvars]
    assert closed.eqns[1].invars[1].val == 2
    close(eval_jaxpr(closed.jaxpr, [jnp.ones(3)], X), [2 * X])
    with pytest.raises(ValueError, match="1 constants and 1 arguments"):
        eval_jaxpr(closed.jaxpr, [], X)


def test_the_result_still_shows_the_core_program():
    closed = ft.make_jaxpr(lambda x: x.sum())(X)
    assert str(closed) == str(closed.program) and str(closed).startswith("program(")
    assert len(closed.inputs) == len(closed.outputs) == len(closed.equations) == 1
    assert "b:f32[] = reduce_sum[axes=(0,)] a" in str(closed.jaxpr)


def test_a_captured_tracer_keeps_its_gradient():
    def loss(w):
        closed = ft.make_jaxpr(lambda x: (x * w).sum())(X)
        return core.jaxpr_as_fun(closed)(X)[0]

    close(ft.grad(loss)(jnp.ones(3)), X)


def test_an_integer_s_tangent_passes_through():
    zero = np.zeros(2, ft.float0)
    closed = ft.make_jaxpr(lambda t, x: (t, -x))(zero, X)
    for results in core.jaxpr_as_fun(closed)(zero, X), rebound(closed, zero, X):
        assert (results[0].dtype, results[0].shape) == (ft.float0, (2,))


def test_axis_env_binds_names():
    closed = ft.make_jaxpr(lambda x: lax.psum(x, "i"), axis_env=[("i", 3)])(1.0)
    assert closed.eqns[0].primitive is lax.psum_p and closed.eqns[0].params["axes"] == ("i",)
    close(ft.vmap(lambda x: rebound(closed, x)[0], axis_name="i")(X), [X.sum()] * 3)


def test_effects_are_kept_and_run_once():
    seen = []
    closed = ft.make_jaxpr(lambda x: ft.debug.callback(seen.append, x))(X)
    assert closed.effects and closed.eqns[0].effects and not seen
    assert names_in(pe.dce_jaxpr(closed.jaxpr, [])[0]) == ["debug_callback"]
    rebound(closed, X)
    close(seen, [X])


def test_a_change_takes_effect_whether_by_a_copy_or_in_place():
    traced = lambda: ft.make_jaxpr(ft.jit(lambda x: jnp.sin(x)))(X)
    closed = traced()
    (call,) = closed.eqns
    inner = call.params["jaxpr"]
    swapped = inner.jaxpr.replace(eqns=[inner.eqns[0].replace(primitive=lax.cos_p)])
    call = call.replace(params=call.params | {"jaxpr": inner.replace(jaxpr=swapped)})
    close(eval_jaxpr(closed.jaxpr.replace(eqns=[call]), [], X), [np.cos(X)])
    close(eval_jaxpr(closed.jaxpr, [], X), [np.sin(X)])
    closed = traced()
    closed.eqns[0].params["jaxpr"].eqns[0].primitive = lax.exp_p
    close(eval_jaxpr(closed.jaxpr, [], X), [np.exp(X)])


def test_a_jaxpr_built_by_hand():
    x, y, total = core.Var(VECTOR), core.Var(VECTOR), core.Var(VECTOR.update(shape=()))
    eqns = [
        core.new_jaxpr_eqn([x, core.Literal(3.0, total.aval)], [y], lax.mul_p, {}, core.no_effects),
        core.new_jaxpr_eqn([y], [total], lax.reduce_sum_p, {"axes": (0,)}, core.no_effects),
    ]
    jaxpr = core.Jaxpr([], [x], [total], eqns)
    core.check_jaxpr(jaxpr)
    call = lambda x: primitives.jit_p.bind(x, jaxpr=core.ClosedJaxpr(jaxpr, []), name="f")[0]
    close(ft.grad(call)(X), [3, 3, 3])
    for broken in eqns[::-1], [eqns[0], eqns[1].replace(params={"axes": ()})]:
        with pytest.raises(core.JaxprTypeError):
            core.check_jaxpr(jaxpr.replace(eqns=broken))


def test_jit_s_trace_stage():
    traced = ft.jit(lambda x, n: x**n, static_argnums=1).trace(X, 3)
    assert traced.jaxpr.eqns[0].params == {"y": 3} and traced.out_info.shape == (3,)
    close(core.jaxpr_as_fun(traced.jaxpr)(X), [X**3])
    assert "integer_pow" in traced.lower().as_text()


def test_a_python_float_shows_at_the_default_width():
    scaled = ft.jit(lambda x, by: x * by)
    assert scaled.trace(X, 0.1).jaxpr.in_avals[1].dtype == np.float32
    closed = ft.make_jaxpr(lambda x: scaled(x, 0.1))(X)
    assert names_in(closed.jaxpr) == ["jit", "mul"]
    np.testing.assert_array_equal(rebound(closed, X)[0], scaled(X, 0.1))


def test_scopes_are_relative_to_their_jaxpr():
    inner = ft.jit(ft.named_call(jnp.sin, name="c"))

    def f(x):
        with ft.named_scope("a"), ft.named_scope("b"):
            y = inner(x)
        return -y

    call, negation = ft.make_jaxpr(f)(X).eqns
    stacks = [eqn.source_info.name_stack for eqn in (call, *call.params["jaxpr"].eqns, negation)]
    assert list(map(str, stacks)) == ["a/b", "c", ""]


def test_partial_evaluation_looks_inside_loops():
    def f(known, unknown):
        step = lambda pair, _: ((pair[0] * 2, pair[1] + pair[0]), None)
        return lax.scan(step, (known, unknown), length=3)[0] if known[0] > 0 else None

    given = [pe.PartialVal.known(jnp.asarray(X)), pe.PartialVal.unknown(VECTOR)]
    jaxpr, (first, second), consts = pe.trace_to_jaxpr_nounits(linear_util.wrap_init(f), given)
    close(first.get_known(), 8 * X)
    assert tuple(second) == (VECTOR, None)
    close(eval_jaxpr(jaxpr, consts, np.ones(3, np.float32)), [1 + 7 * X])


def test_dce_looks_inside_calls_branches_and_loops():
    def f(x, y, z):
        step = lambda c, _: ((c[0] + c[1], c[1] * 2, jnp.sin(c[2])), None)
        loop = lambda *carries: lax.scan(step, carries, length=2)[0]
        return ft.jit(lambda *xs: lax.cond(xs[0][0] > 0, loop, lambda *xs: xs, *xs))(x, y, z)

    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(linear_util.wrap_init(f), [VECTOR] * 3)
    pruned, stay = pe.dce_jaxpr(jaxpr, [True, False, False])
    assert stay == [True, True, False] and "sin" not in names_in(pruned)
    close(eval_jaxpr(pruned, consts, X, 2 * X), [7 * X])


def test_wrappers_nest_and_store():
    @linear_util.transformation_with_aux
    def counted(scale, *args):
        result = yield [scale * x for x in args], {}
        yield result, len(args)

    leaves, tree = ft.tree.flatten((({"a": 1}, 2), {"c": 3}))
    wrapped = linear_util.wrap_init(lambda d, b, c, e: {"sum": d["a"] + b + c + e}, {"e": 4})
    flat, out_tree = ft.api_util.flatten_fun(wrapped, tree)
    flat, count = counted(flat, 10)
    with pytest.raises(linear_util.StoreException):
        out_tree()
    results = flat.call_wrapped(*leaves)
    assert (out_tree().unflatten(results), count()) == ({"sum": 64}, 3)


def test_trace_state_tells_traces_apart():
    outside, states = core.get_opaque_trace_state(), []

    def f(x):
        states.append(core.get_opaque_trace_state())
        with ft.ensure_compile_time_eval():
            assert core.get_opaque_trace_state() == states[-1] != outside
        with core.take_current_trace():
            assert not isinstance(jnp.ones(2), ft.core.Tracer)
        return x

    ft.grad(f)(1.0), ft.vmap(f)(X)
    assert states[0] != states[1] and outside == core.get_opaque_trace_state()


def test_a_trace_of_the_user_s_own():
    class Boxed(ft.core.Tracer):
        def __init__(self, trace, value):
            super().__init__(trace, ft.typeof(value))
            self.value = value

    class Logging(ft.core.Trace):
        def process_primitive(self, primitive, tracers, params):
            names.append(primitive.name)
            values = [x.value if isinstance(x, Boxed) else x for x in tracers]
            result = primitive.bind_with_trace(parent, values, list(map(ft.typeof, values)), params)
            return ft.tree.map(lambda x: Boxed(self, x), result)

    names, trace = [], Logging()
    with core.take_current_trace() as parent, core.set_current_trace(trace):
        result = ft.jit(jnp.exp)(ft.nn.relu(Boxed(trace, jnp.asarray(X))).mean())
    assert names[-3:] == ["reduce_sum", "div", "jit"]
    close(result.value, np.exp(np.maximum(X, 0).mean()))


def test_a_linearization_has_the_same_constants_with_values_as_with_tracers():
    def constants(x, scale):
        linear = ft.linearize(lambda x: jnp.sin(x * scale), x)[1]
        return [c.shape for c in ft.make_jaxpr(linear)(x).consts]

    found, args = [], (jnp.ones(2), jnp.float32(3))
    ft.eval_shape(lambda *args: found.extend(constants(*args)), *args)
    assert constants(*args) == found == [(), (2,)]

"""Equations name JAX's primitives and parameters, and mean what those do."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.extend import core
from tests.ops import checks
from tests.ops.selection import table_rows
from tests.support.interpreters import in_jax, names_in, rebound, walk

A = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


def test_binding_again_gives_each_operation_s_values_and_gradients(pytestconfig):
    for row in table_rows(pytestconfig):
        if not row.drawn_for("jaxpr", 3 if row.id.startswith("primitives.") else 30):
            continue
        case = checks.first_case(row.spec)
        with checks.precision_of(case.dtype), checks.noting(row.id):
            for job in checks.plain_jobs([case]) + checks.gradient_jobs(case):
                operands = checks.placed(job.values)
                closed = ft.make_jaxpr(job.function)(*operands)
                core.check_jaxpr(closed.jaxpr)
                found, expected = rebound(closed, *operands), job.function(*operands)
                checks.assert_same(found, ft.tree.leaves(expected), 4 * row.spec.tolerance)


def convolved(lax, x):
    return lax.conv_general_dilated(x[None, None], x[None, None, :2], (2, 1), "SAME")


ALIKE = {
    "elementwise": lambda np, lax, x: np.exp(x) * 2 + np.tanh(x) ** 3 - (x > 0).astype(x.dtype),
    "broadcasting": lambda np, lax, x: x / x.sum(0) - x.max(1, keepdims=True),
    "mean": lambda np, lax, x: x.mean(1),
    "vectors": lambda np, lax, x: (x @ x[0]) @ x[:, 1],
    "batches": lambda np, lax, x: lax.dot_general(
        x.reshape(3, 2, 2), x.reshape(2, 3, 2), (((2,), (0,)), ((0,), (1,))), None, x.dtype
    ),
    "convolution": lambda np, lax, x: convolved(lax, x),
    "scan": lambda np, lax, x: lax.scan(lambda c, row: (c * row, -c), x[0], x, reverse=True),
    "while": lambda np, lax, x: lax.while_loop(lambda c: c[0, 0] < 3, lambda c: c + x * x, x),
    "cond": lambda np, lax, x: lax.cond(x[0, 0] > 0, np.sin, np.cos, x),
}


def outline(jaxpr):
    """Each equation's name, result shapes and plain parameters, and the same for its bodies."""

    def plain(value):
        if hasattr(value, "eqns"):
            return outline(value)
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    return [
        (
            e.primitive.name,
            [v.aval.shape for v in e.outvars],
            {k: plain(x) for k, x in e.params.items()},
        )
        for e in jaxpr.eqns
    ]


@pytest.mark.parametrize("name", ALIKE)
def test_the_equations_are_those_of_jax(name):
    jax = pytest.importorskip("jax")
    if jax.__version_info__[:2] != ft.version.__version_info__[:2]:
        pytest.skip("other releases of JAX give their primitives other parameters")
    ours = ft.make_jaxpr(lambda x: ALIKE[name](jnp, lax, x))(A)
    assert outline(ours) == outline(jax.make_jaxpr(lambda x: ALIKE[name](jax.numpy, jax.lax, x))(A))


def test_jax_computes_the_same_from_our_equations():
    jax = pytest.importorskip("jax")

    def loss(x, rows):
        square = x[rows] @ x.T + 9 * jnp.eye(3)
        parts = convolved(lax, x), jnp.linalg.solve(square, jnp.sort(x)), jnp.fft.rfft(x, axis=0)
        return sum(abs(part).std() for part in parts) + ft.nn.gelu(x.at[rows].mul(x)).sum()

    function, rows = ft.value_and_grad(loss), np.array([2, 0, 1], np.int32)
    with jax.enable_x64():  # some of our derivatives take steps in double precision
        theirs = jax.jit(in_jax(ft.make_jaxpr(function)(A, rows)))(A, rows)
    for found, expected in zip(theirs, function(A, rows), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@ft.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 5 * tangents[0]))


@ft.custom_vjp
def flipped(x):
    return jnp.sin(x)


flipped.defvjp(lambda x: (flipped(x), None), lambda _, t: (-t,))


@pytest.mark.parametrize(
    ("function", "name", "slope"),
    [
        (steep, "custom_jvp_call", 5),
        (flipped, "custom_vjp_call", -1),
        (ft.nn.relu, "custom_jvp_call", 0),
    ],
)
def test_custom_derivatives_survive(function, name, slope):
    closed = ft.make_jaxpr(function)(0.0)
    (eqn,) = closed.eqns
    assert eqn.primitive.name == name
    body = eqn.params["call_jaxpr"]
    other = ft.make_jaxpr(lambda x: core.jaxpr_as_fun(body)(x)[0] + 7)(0.0)
    changed = lambda x: eqn.primitive.bind(x, **eqn.params | {"call_jaxpr": other})
    for evaluate, value in (
        (core.jaxpr_as_fun(closed), 0),
        (lambda x: rebound(closed, x), 0),
        (changed, 7),
    ):
        assert evaluate(0.0) == [value]
        assert ft.grad(lambda x, evaluate=evaluate: evaluate(x)[0])(0.0) == slope


def test_binding_again_compiles_to_the_same_work():
    def step(x, rows, key):
        hidden = ft.nn.relu(x[rows] @ x.T) + ft.random.normal(key, (3, 3))
        return lax.scan(lambda c, row: (c.at[rows].add(row), c), hidden[0], ft.nn.softmax(hidden))

    arguments = A, np.array([2, 0, 1], np.int32), ft.random.key(0)
    closed = ft.make_jaxpr(step)(*arguments)
    work = lambda f: ft.jit(f).lower(*arguments).compile().cost_analysis()
    assert work(step) == work(core.jaxpr_as_fun(closed)) == work(lambda *xs: rebound(closed, *xs))


def test_a_user_s_primitive_is_shown_as_itself():
    double = core.Primitive("double")
    double.def_abstract_eval(lambda x, *, by: x)
    double.def_lowering(lambda x, *, by: by * x)
    (eqn,) = ft.make_jaxpr(lambda x: double.bind(x, by=2))(A).eqns
    assert eqn.primitive is double and double.get_bind_params(eqn.params) == {"by": 2}


def test_an_inverse_by_a_table_of_primitives():
    inverses = {lax.exp_p: jnp.log, lax.tanh_p: jnp.arctanh}
    function = lambda x: jnp.exp(jnp.tanh(x))
    y = function(A)
    for eqn in reversed(ft.make_jaxpr(function)(A).eqns):
        y = inverses[eqn.primitive](y)
    np.testing.assert_allclose(y, A, atol=1e-5)


def test_interval_arithmetic_bounds_a_layer():
    def bound(eqn, operands):
        if eqn.primitive is core.primitives.custom_jvp_call_p:
            return walk(eqn.params["call_jaxpr"], operands, bound, exact)
        if eqn.primitive is lax.dot_general_p:
            (w, _), (low, high) = operands
            middle, radius = w @ (low + high) / 2, abs(w) @ (high - low) / 2
            return middle - radius, middle + radius
        assert eqn.primitive in (lax.add_p, lax.max_p)
        return [eqn.primitive.bind(*ends) for ends in zip(*operands)]

    exact, x = lambda value, aval: (value, value), A[0]
    closed = ft.make_jaxpr(lambda x: ft.nn.relu(A @ x + 1))(x)
    assert names_in(closed.jaxpr) == ["dot_general", "add", "custom_jvp_call", "max"]
    ((low, high),) = walk(closed, [(x - 0.1, x + 0.1)], bound, exact)
    spread = 0.1 * abs(A).sum(1)
    np.testing.assert_allclose(
        [low, high], np.maximum([A @ x + 1 - spread, A @ x + 1 + spread], 0), 1e-5
    )

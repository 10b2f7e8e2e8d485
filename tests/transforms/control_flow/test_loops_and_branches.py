"""The interface of loops and branches, their errors, and what their derivatives store."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.ad_checkpoint import checkpoint_name
from functrace.core.errors import NotLinearError
from functrace.test_util import check_grads
from functrace.transforms.jit import eager_control_flow
from tests.support.arrays import normal_stream
from tests.support.processes import ROOT

normal = normal_stream()


def equations(program, name):
    """Every equation of the named primitive, at any depth."""
    for equation in program.equations:
        if equation.primitive.name == name:
            yield equation
        for body in equation.bodies():
            yield from equations(body, name)


def stacked_shapes(loss, *args):
    """The shapes that the first scan stacks, in the gradient of `loss`."""
    forward = next(equations(ft.make_jaxpr(ft.grad(loss))(*args), "scan"))
    return sorted(x.type.shape for x in forward.results[forward.params["carries"] :])


@pytest.fixture(params=["compiled", "disable_jit"])
def both_modes(request):
    with ft.disable_jit(request.param == "disable_jit"):
        yield


@pytest.mark.usefixtures("both_modes")
class TestValues:
    def test_scan_over_pytrees_in_reverse(self):
        def step(carry, x):
            return {"sum": carry["sum"] + x[0] * x[1], "none": None}, [carry["sum"]]

        xs = np.arange(4.0), np.array([1.0, 2, 3, 4])
        carry, (before,) = lax.scan(step, {"sum": 0.0, "none": None}, xs, reverse=True, unroll=2)
        assert carry == {"sum": 20, "none": None}
        assert_array_equal(before, [20, 18, 12, 0])

    def test_scan_of_no_steps(self):
        f = lambda c: lax.scan(lambda c, x: (c * x.sum(), x), c, jnp.zeros((0, 3)))
        carry, ys = f(2.0)
        assert carry == 2 and ys.shape == (0, 3)
        assert ft.grad(lambda c: f(c)[0])(2.0) == 1

    def test_while_and_fori(self):
        assert lax.while_loop(lambda x: x < 100, lambda x: x * 3, 1) == 243
        assert (
            lax.while_loop(lambda x: x < 100, lambda x: x * 3, 1, max_steps=2, truncate=True) == 9
        )
        count = lambda a, b: lax.fori_loop(a, b, lambda i, total: total + i, 0)
        assert count(2, 5) == ft.jit(count)(2, 5) == 9
        assert count(5, 2) == ft.jit(count)(5, 2) == 0

    def test_cond_and_switch(self):
        assert lax.cond(0.5, lambda x: x + 1, lambda x: x - 1, operand=1) == 2
        assert lax.cond(False, lambda a, b: (a, b), lambda a, b: (a, -b), 1, 2) == (1, -2)
        branches = [lambda: 10, lambda: 11, lambda: 12]
        indices = [-3, 1, np.uint32(2**32 - 1), jnp.asarray(2**32, jnp.int64)]
        assert [lax.switch(i, branches) for i in indices] == [10, 11, 12, 12]

    @pytest.mark.parametrize("batch_size", [None, 0, 2, 3, 9])
    def test_map(self, batch_size):
        xs = normal(6 + (batch_size == 3), 2)
        found = lax.map(lambda x: {"y": x[0] * x[1]}, xs, batch_size=batch_size)
        assert_allclose(found["y"], xs.prod(1), rtol=1e-6)


def test_disable_jit_gives_bodies_real_values():
    seen = []
    with ft.disable_jit():
        lax.fori_loop(0, 2, lambda i, x: seen.append(float(x)) or x + 1, 5.0)
        lax.while_loop(lambda x: x < 1, lambda x: seen.append(int(x)) or x + 1, 0)
        lax.cond(True, lambda: seen.append("yes"), lambda: seen.append("no"))
    assert seen == [5, 6, 0, "yes"]


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 11])
@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_keeps_the_order_of_operands(length, reverse):
    matrices, direction = normal(3, length, 2, 2), -1 if reverse else 1
    expected = matrices[:, ::direction].astype(np.float64)
    for i in range(1, length):
        expected[:, i] = expected[:, i - 1] @ expected[:, i]
    found = lax.associative_scan(jnp.matmul, matrices, reverse, axis=1)
    assert_allclose(found, expected[:, ::direction], rtol=1e-4, atol=1e-5)


def test_weak_carries_take_the_type_of_the_step():
    assert lax.scan(lambda c, x: (c + x, None), 0, np.ones(2, np.float16))[0].dtype == np.float16
    xs = jnp.zeros(2, jnp.float64)
    assert lax.scan(lambda c, x: (c + x, None), 0.1, xs)[0].item() == 0.1
    assert lax.cond(False, lambda: xs[0], lambda: 0.1).item() == 0.1
    a, b = lax.fori_loop(0, 2, lambda i, s: (s[1], s[1] + 0.5), (0, 0))
    assert (a, b) == (0.5, 1.0)
    assert lax.fori_loop(np.int8(0), np.int8(20), lambda i, _: i * i, 0) == 361


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: lax.scan(lambda c, _: ({"h": c["h"][1:]}, None), {"h": jnp.ones(3)}, length=2),
            TypeError,
            r"carry\['h'\] is float32\[3\] on entry, but float32\[2\] on exit",
        ),
        (
            lambda: lax.while_loop(lambda c: True, lambda c: (c[0] / 2,), (jnp.int32(1),)),
            TypeError,
            r"carry\[0\] is int32\[\] on entry, but float32\[\] on exit",
        ),
        (
            lambda: lax.cond(True, lambda: [1.0], lambda: [1]),
            TypeError,
            r"result\[0\] is int32\[\] in false_fun, but float32\[\] in true_fun",
        ),
        (lambda: lax.switch(0, [lambda: 1, lambda: (1,)]), TypeError, "different structures"),
        (lambda: lax.scan(lambda c, x: ((c, c), x), 0, length=1), TypeError, "its structure"),
        (lambda: lax.scan(lambda c, x: c, 0, length=1), TypeError, "must return a pair"),
        (lambda: lax.scan(lambda c, x: (c, x), 0), ValueError, "nothing to run over"),
        (lambda: lax.scan(lambda c, x: (c, x), 0, jnp.ones(2), 3), ValueError, "length is 3"),
        (lambda: lax.while_loop(lambda x: x, abs, 1.0), TypeError, "boolean scalar"),
        (lambda: lax.fori_loop(0.0, 2, lambda i, x: x, 0), TypeError, "integer scalars"),
        (lambda: lax.cond(jnp.ones(2), abs, abs, 1), TypeError, "must be a scalar"),
        (lambda: lax.fori_loop(0, 2, lambda i, x: x, "a"), TypeError, "is a str"),
        (lambda: lax.scan(lambda c, x: (c if c else x, x), 0, length=1), TypeError, "carry"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert __file__ in str(raised.value)


def test_eager_loops_share_a_program_and_see_current_closures():
    settings = {"factor": 2.0, "offset": jnp.ones(2)}
    step = lambda i, x: ft.nn.relu(x * settings["factor"] + settings["offset"])
    run = lambda: lax.fori_loop(0, 2, step, jnp.ones(2))
    assert_array_equal(run(), [7, 7])
    built = eager_control_flow._loop_for.cache_info().misses
    settings["offset"] = jnp.zeros(2)
    assert_array_equal(run(), [4, 4])
    assert eager_control_flow._loop_for.cache_info().misses == built
    settings["factor"] = 3.0
    assert_array_equal(run(), [9, 9])


def test_scan_stacks_no_invariant_and_no_slice():
    @ft.jit
    def layer(h, weights, x):
        return jnp.exp(h @ jnp.sin(weights).T) * x

    def loss(weights, xs):
        step = lambda s, x: ((layer(s[0], s[1], x), s[1]), None)
        return lax.scan(step, (jnp.ones(20), weights), xs)[0][0].sum()

    shapes = stacked_shapes(loss, normal(20, 20), normal(7, 20))
    assert [np.prod(shape) for shape in shapes] == [7 * 20, 7 * 20]


def test_bounded_while_stacks_no_carry_that_is_passed_on():
    def loss(weights):
        step = lambda s: (jnp.tanh(s[1] @ s[0]), s[1])
        return lax.while_loop(lambda s: s[0][0] > 0, step, (jnp.ones(20), weights), max_steps=7)[0][
            0
        ]

    assert max(map(np.prod, stacked_shapes(loss, normal(20, 20)))) == 7 * 20


def test_scan_of_a_tiny_step_stacks_only_the_carry():
    def loss(matrix):
        slope = lambda y: jnp.sin(matrix @ y) * y.sum()
        step = lambda y, _: (y + slope(y + slope(y)), None)
        return lax.scan(step, jnp.ones(3), length=9)[0].sum()

    assert stacked_shapes(loss, normal(3, 3)) == [(9, 3)]


@pytest.mark.parametrize(("rows", "products_in_loop"), [(2, 1), (64, 2)])
def test_weight_gradient_is_one_product_after_the_loop_if_that_is_cheaper(rows, products_in_loop):
    def loss(weights, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ weights.T + x), None), xs[0], xs)[0].sum()

    program = ft.make_jaxpr(ft.grad(loss))(normal(24, 24), normal(5, rows, 24))
    _, backward = equations(program, "scan")
    assert len(list(equations(backward.params["body"], "matmul"))) == products_in_loop


@pytest.mark.parametrize("traced_bound", [False, True])
def test_gradient_of_reading_elements_does_no_whole_array_work_in_the_loop(traced_bound):
    def loss(xs, count):
        step = lambda i, total: total + xs[i] * xs[i + 1]
        return lax.fori_loop(0, count if traced_bound else 49, step, 0.0)

    xs = normal(50)
    program = ft.make_jaxpr(ft.grad(loss))(xs, 49)
    assert all(e.results[0].type.size == 1 for e in equations(program, "add"))
    expected = np.pad(xs[1:], (0, 1)) + np.pad(xs[:-1], (1, 0))
    assert_allclose(ft.jit(ft.grad(loss))(xs, 49), expected, atol=1e-6)


def test_reverse_mode_through_while_at_every_trip_count():
    def f(x, count):
        return lax.fori_loop(0, count, lambda i, y: y + jnp.sin(y + i) / 8, x)

    counts, y, slopes = np.arange(70), 0.3, [1.0]
    for i in counts[:-1]:
        slopes.append(slopes[-1] * (1 + np.cos(y + i) / 8))
        y += np.sin(y + i) / 8
    assert_allclose(ft.jit(ft.vmap(ft.grad(f), (None, 0)))(0.3, counts), slopes, rtol=1e-4)
    assert_allclose([ft.grad(f)(0.3, n) for n in (0, 33)], [1, slopes[33]], rtol=1e-4)


def test_linear_transpose_of_loops_and_branches():
    def f(x):
        x = lax.fori_loop(0, jnp.asarray(3), lambda i, y: y[::-1] * (i + 1.0), x)
        x = lax.cond(True, lambda y: y * jnp.array([1.0, 2.0]), lambda y: y, x)
        return lax.scan(lambda c, y: (c + y, c), 0.0, x)[1]

    assert_array_equal(ft.linear_transpose(f, jnp.ones(2))(jnp.ones(2))[0], [0, 6])
    growing = lambda x: lax.while_loop(lambda y: y < 9, lambda y: y * 2, x)
    with pytest.raises(NotLinearError, match="while loop"):
        ft.linear_transpose(growing, 1.0)(1.0)


def test_mapped_loops_and_branches_inside_a_jvp_rule_transpose():
    @ft.custom_jvp
    def root(x):
        return jnp.sqrt(jnp.abs(x))

    @root.defjvp
    def root_jvp(primals, tangents):
        side = lambda sign: lambda x, t: (jnp.sqrt(sign * x), sign * t / (2 * jnp.sqrt(sign * x)))
        return lax.cond(primals[0] > 0, side(1), side(-1), *primals, *tangents)

    assert_allclose(ft.grad(lambda x: ft.vmap(root)(x).sum())(jnp.array([4.0, -1.0])), [0.25, -0.5])


def test_custom_vjp_with_a_static_argument_in_a_loop():
    times = ft.custom_vjp(lambda f, x: f(x), nondiff_argnums=(0,))
    times.defvjp(lambda f, x: (f(x), None), lambda f, _, g: (10 * f(g),))
    loop = lambda x: lax.while_loop(lambda y: y < 4, lambda y: times(lambda z: 2 * z, y), x)
    assert ft.grad(loop)(1.0) == ft.jvp(loop, (1.0,), (1.0,))[1] == 400

    clipped = ft.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    loop = lambda x: lax.fori_loop(0, 3, lambda i, y: 2 * clipped(y), x)
    assert ft.grad(loop)(1.0) == 1
    with pytest.raises(NotLinearError, match="linear in its cotangent"):
        ft.jvp(loop, (1.0,), (1.0,))


class TestCheckpoint:
    @staticmethod
    def block(x, weights):
        return jnp.sin(checkpoint_name(jnp.sin(x @ weights), "hidden")[:, :3] * 2)

    def test_a_convolution_counts_as_a_dot(self):
        block = lambda x, w: jnp.sin(lax.conv(x, w, (1,), "VALID"))
        saving = ft.checkpoint(block, policy=ft.checkpoint_policies.dots_saveable)
        _, pull_back = ft.vjp(saving, normal(1, 2, 9), normal(5, 2, 3))
        assert 5 * 7 in [leaf.size for leaf in ft.tree.leaves(pull_back)]

    @pytest.mark.parametrize(
        ("policy", "saved"),
        [
            (None, []),
            (ft.checkpoint_policies.dots_saveable, [(4, 6)]),
            (ft.checkpoint_policies.save_only_these_names("hidden"), [(4, 6)]),
            (ft.checkpoint_policies.save_any_names_but_these("hidden"), []),
            (ft.checkpoint_policies.everything_saveable, [(4, 3), (4, 6)]),
        ],
    )
    def test_saves_arguments_and_what_the_policy_allows(self, policy, saved):
        x, weights = normal(4, 5), normal(5, 6)
        result, pull_back = ft.vjp(ft.checkpoint(self.block, policy=policy), x, weights)
        shapes = sorted(leaf.shape for leaf in ft.tree.leaves(pull_back))
        assert shapes == sorted([x.shape, weights.shape, *saved])
        for found, expected in zip(pull_back(result), ft.vjp(self.block, x, weights)[1](result)):
            assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    def test_in_a_scan_only_the_carry_is_stacked(self):
        def loss(weights):
            step = ft.remat(lambda h, _: (jnp.tanh(jnp.tanh(h @ weights) @ weights.T), None))
            return lax.scan(step, jnp.ones(10), length=7)[0].sum()

        assert stacked_shapes(loss, normal(10, 40)) == [(7, 10)]
        assert not list(equations(ft.make_jaxpr(ft.grad(loss))(normal(10, 40)), "barrier"))

    @pytest.mark.parametrize("prevent_cse", [False, True])
    def test_static_arguments_and_the_barrier(self, prevent_cse):
        f = ft.checkpoint(lambda g, x: g(x), static_argnums=0, prevent_cse=prevent_cse)
        gradient = ft.grad(lambda x: f(jnp.sin, x))
        assert_allclose(ft.jit(gradient)(1.0), np.cos(1), rtol=1e-6)
        assert len(list(equations(ft.make_jaxpr(gradient)(1.0), "barrier"))) == prevent_cse


def test_barriers_change_no_value_or_derivative():
    def f(x, y):
        x, n = lax.optimization_barrier((x * y, 2))
        return lax.depends(jnp.sin(x) * n, [y])

    xs = normal(3)
    assert_allclose(ft.jit(ft.vmap(f, (0, None)))(xs, 2.0), 2 * np.sin(2 * xs), atol=1e-6)
    with ft.enable_x64():
        check_grads(f, (xs.astype(float), 0.7), order=2)


def test_the_neural_ode_example_learns_the_pendulum(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    root, plot = ROOT, tmp_path / "fit.png"
    command = [sys.executable, root / "examples" / "neural_ode.py", f"--plot={plot}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert float(output.stdout.split()[-1]) < 0.15  # predicting zero would score 0.6
    assert plot.stat().st_size


def test_a_function_in_several_branches_is_traced_once():
    draws = iter([2.0, 30.0, 400.0])

    def f(index, x):
        scaled = lambda: next(draws) * x * x
        return lax.switch(index, [scaled, lambda: -x, scaled])

    slopes = ft.jit(ft.vmap(ft.grad(f, 1), (0, None)))(jnp.arange(3), jnp.float32(3))
    assert slopes.tolist() == [12, -1, 12]

"""L-BFGS as a gradient transformation, against dense BFGS, SciPy and optax."""

import itertools

import numpy as np
import pytest
from scipy.optimize import LbfgsInvHessProduct, rosen, rosen_der

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, optim

START = np.array([-1.2, 1.0, -1.2])


pytestmark = pytest.mark.usefixtures("double_precision")


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def iterates(optimizer, function, params, steps, **keywords):
    """The parameters before each step, and the values that the optimizer had for them."""

    def step(carry, _):
        params, state = carry
        value, grad = optim.value_and_grad_from_state(function)(params, state=state, **keywords)
        extra = {"value": value, "grad": grad, "value_fn": function, **keywords}
        updates, state = optimizer.update(grad, state, params, **extra)
        return (optim.apply_updates(params, updates), state), (params, value)

    return ft.device_get(lax.scan(step, (params, optimizer.init(params)), length=steps)[1])


def test_the_direction_is_that_of_dense_bfgs_on_the_recent_pairs_with_curvature():
    rng, scaling = np.random.default_rng(0), optim.scale_by_lbfgs(memory_size=3)
    points, gradients = rng.standard_normal((2, 14, 5))
    state, update, pairs = scaling.init(points[0]), ft.jit(scaling.update), []
    first, state = update(gradients[0], state, points[0])
    np.testing.assert_allclose(first, gradients[0] / np.linalg.norm(gradients[0]))
    for k in range(1, 14):
        s, y = points[k] - points[k - 1], gradients[k] - gradients[k - 1]
        pairs += [(s, y)] if s @ y > 0 else []
        found, state = update(gradients[k], state, points[k])
        if pairs:
            steps, changes = map(np.array, zip(*pairs[-3:]))
            scale = steps[-1] @ changes[-1] / (changes[-1] @ changes[-1])
            inverse = scale * LbfgsInvHessProduct(steps, scale * changes).todense()
            np.testing.assert_allclose(found, inverse @ gradients[k], 1e-9)
    assert 3 < len(pairs) < 13


def test_every_step_meets_the_strong_wolfe_conditions_and_the_value_never_rises():
    points, values = iterates(optim.lbfgs(), rosenbrock, START, 100)
    np.testing.assert_allclose(points[-1], 1, 1e-12)
    np.testing.assert_allclose(values, rosen(points.T), 1e-6, 1e-20)
    assert (np.diff(values) <= 0).all()
    for old, new in itertools.pairwise(points[:25]):
        slope = rosen_der(old) @ (new - old)
        assert rosen(new) <= rosen(old) + 1e-4 * slope
        assert abs(rosen_der(new) @ (new - old)) <= -0.9 * slope


@pytest.mark.parametrize("bounds", [None, ({"a": -2.0, "b": None}, {"a": 2.0, "b": 2.0})])
def test_a_float32_pytree_at_any_scale_under_vmap(bounds):
    function = lambda p, scale: scale * rosenbrock(jnp.append(p["a"], p["b"]))
    optimizer, start = optim.lbfgs(bounds=bounds), {"a": np.float32([-1.2, 1]), "b": np.float32(0)}

    def solve(scale):
        def step(_, carry):
            params, state = carry
            value, grad = ft.value_and_grad(function)(params, scale)
            extra = {"value": value, "grad": grad, "value_fn": function, "scale": scale}
            updates, state = optimizer.update(grad, state, params, **extra)
            return optim.apply_updates(params, updates), state

        return lax.fori_loop(0, 70, step, (start, optimizer.init(start)))[0]

    for leaf in ft.vmap(solve)(np.float32([1e-8, 1, 1e8])).values():
        assert leaf.dtype == np.float32
        np.testing.assert_allclose(leaf, 1, 1e-4)


def test_no_evaluation_leaves_the_box_even_from_outside():
    lower, upper, seen = np.array([0.1, 1e-20, 0.3, -9]), np.array([0.7, 5, 0.3, 9]), []

    def function(x):
        ft.debug.callback(lambda x: seen.append(np.array(x)), x)
        return ((x - np.array([3, -2, 1, 0.5])) ** 2 * np.array([1, 30, 2, 7])).sum()

    points, _ = iterates(optim.lbfgs(bounds=(lower, upper)), function, np.array([-5, 3, 7, 1.0]), 9)
    for visited in np.array(seen), points[2:]:
        assert (lower <= visited).all() and (visited <= upper).all()
    np.testing.assert_allclose(points[-1], [0.7, 1e-20, 0.3, 0.5], 1e-9)


def test_it_steps_back_from_nan_with_a_line_search_of_ones_own():
    search = optim.scale_by_zoom_linesearch(20, 50.0, initial_guess_strategy="one")
    optimizer = optim.lbfgs(learning_rate=30.0, linesearch=search)
    points, values = iterates(optimizer, lambda x, w: w * x - jnp.log(x), 5.0, 25, w=2.0)
    assert np.isfinite(values).all()
    np.testing.assert_allclose(points[-1], 0.5, 1e-6)


def test_fixed_steps_match_optax():
    optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")

    def run(library, optimizers):
        optimizer, x = optimizers.lbfgs(0.3, 2, linesearch=None), np.float32([3, -2, 1])
        state, update = optimizer.init(x), library.jit(optimizer.update)
        for _ in range(6):
            updates, state = update(np.float32([1, 2, 5]) * x, state, x)
            x = x + np.asarray(updates)
        return x, int(optimizers.tree.get(state, "count"))

    found, expected = run(ft, optim), run(jax, optax)
    np.testing.assert_allclose(found[0], expected[0], 1e-4)
    assert found[1] == expected[1]


def test_fixed_steps_stay_in_the_box():
    optimizer, x = optim.lbfgs(100.0, linesearch=None, bounds=(0.1, 2.0)), jnp.ones(2)
    updates, _ = optimizer.update(jnp.array([1.0, -1.0]), optimizer.init(x), x)
    reached = np.asarray(optim.apply_updates(x, updates))
    assert 0.1 <= reached[0] < 0.1 + 1e-15 and reached[1] == 2


def test_misuse():
    optimizer, x = optim.lbfgs(), jnp.ones(2)
    with pytest.raises(ValueError, match="memory_size"):
        optim.lbfgs(memory_size=0)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(x, optimizer.init(x))
    with pytest.raises(ValueError, match="grads has the shapes"):
        optimizer.update({"x": x}, optimizer.init(x), x)
    with pytest.raises(TypeError, match="value_fn"):
        optimizer.update(x, optimizer.init(x), x)
    with pytest.raises(ValueError, match="holds no value"):
        optim.value_and_grad_from_state(jnp.sum)(x, state=optim.adam(0.1).init(x))


def test_parameters_may_be_named_like_fields_of_the_state():
    params = {"value": 1.0, "grad": 2.0, "box": 3.0}
    both = optim.value_and_grad_from_state(lambda p: sum(x * x for x in p.values()))
    value, grad = both(params, state=optim.lbfgs(bounds=(None, 2.0)).init(params))
    assert value == 9 and grad == {"value": 2, "grad": 4, "box": 4}

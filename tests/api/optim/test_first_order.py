"""Gradient transformations and schedules, against optax."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import optim
from functrace.test_util import check_grads

optax = pytest.importorskip("optax")
jax = pytest.importorskip("jax")

OPTIMIZERS = {
    "sgd": lambda o: o.sgd(0.1),
    "momentum": lambda o: o.sgd(o.linear_schedule(0.1, 0.0, 3), 0.9),
    "nesterov": lambda o: o.sgd(0.1, 0.9, nesterov=True, accumulator_dtype=np.float16),
    "adam": lambda o: o.adam(0.1),
    "nadam": lambda o: o.adam(0.1, 0.8, 0.9, 1e-2, 1e-1, np.float16, nesterov=True),
    "adamw": lambda o: o.adamw(0.1),
    "mask": lambda o: o.adamw(0.1, weight_decay=0.3, mask={"w": True, "rest": False}),
    "scheduled": lambda o: o.adamw(
        o.warmup_cosine_decay_schedule(0.01, 0.1, 2, 5),
        weight_decay=o.linear_schedule(0.5, 0.1, 3),
        mask=lambda params: {"w": params["w"].ndim > 1, "rest": [False, None, True]},
    ),
    "clipped": lambda o: o.chain(o.clip_by_global_norm(3.0), o.clip(1.0), o.sgd(0.1)),
    "masked": lambda o: o.masked(o.adam(0.1), {"w": False, "rest": True}),
    "adaptive": lambda o: o.chain(o.adagrad(1.0), o.adamax(1.0), o.ema(0.7), o.lamb(0.1)),
    "partition": lambda o: o.multi_transform(
        {"fast": o.lion(0.1), "slow": o.nadamw(0.01), "frozen": o.set_to_zero()},
        {"w": "fast", "rest": ["slow", None, "frozen"]},
    ),
}
# These keep the same information as optax's, in states of another layout.
OTHER_STATES = {
    "rmsprop": lambda o: o.rmsprop(0.1, momentum=0.5, initial_scale=0.2),
    "centered": lambda o: o.rmsprop(0.1, 0.8, 0.1, 0.1, False, True, bias_correction=True),
    "accumulated": lambda o: o.MultiSteps(o.adamw(0.1), 2),
    "summed": lambda o: o.MultiSteps(o.sgd(0.1), lambda step: step + 2, use_grad_mean=False),
    "injected": lambda o: o.inject_hyperparams(o.adamw)(o.linear_schedule(0.1, 0.0, 9), b1=0.5),
}


def draw(seed):
    normal = lambda *shape: np.random.default_rng(seed).standard_normal(shape, np.float32)
    return {"w": normal(3, 2) * seed / 2, "rest": [normal(2), None, normal()]}


def history(library, optimizers, name, wrap=lambda f: f):
    optimizer, params = (OPTIMIZERS | OTHER_STATES)[name](optimizers), library.device_put(draw(1))

    @wrap
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optimizers.apply_updates(params, updates), state

    state = optimizer.init(params)
    for seed in range(5):
        params, state = step(params, state, draw(seed))
    leaves, structure = library.tree.flatten((params, state))
    return list(map(np.asarray, leaves)), str(structure)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_parameters_and_states_match_optax(name):
    expected, structure = history(jax, optax, name, jax.jit)
    for wrap in (lambda f: f), ft.jit:
        found, found_structure = history(ft, optim, name, wrap)
        assert found_structure == structure
        tolerance = 2e-3 if any(x.dtype == np.float16 for x in expected) else 1e-5
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", OTHER_STATES)
def test_parameters_match_optax(name):
    found, expected = history(ft, optim, name)[0], history(jax, optax, name, jax.jit)[0]
    for a, b in zip(found[:3], expected[:3]):
        np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True)


def test_gradients_that_are_not_finite_are_skipped_or_zeroed():
    def outputs(optimizer, gradients):
        state, seen = optimizer.init(1.0), []
        for gradient in gradients:
            update, state = optimizer.update(jnp.asarray(gradient), state)
            seen.append(float(update))
        return seen

    guarded = optim.apply_if_finite(optim.trace(0.5), max_consecutive_errors=1)
    assert outputs(guarded, [2.0, np.nan, 2.0, np.inf, np.inf]) == [2, 0, 3, 0, np.inf]
    assert outputs(optim.zero_nans(), [2.0, np.nan, np.inf]) == [2, 0, np.inf]


def test_an_injected_learning_rate_can_be_changed_in_the_state():
    optimizer = optim.inject_hyperparams(optim.sgd)(learning_rate=0.1)
    state = optimizer.init(1.0)
    state.hyperparams["learning_rate"] = 0.5
    update, state = optimizer.update(4.0, state)
    assert update == -2 and optim.tree_utils.tree_get(state, "learning_rate") == 0.5


def test_injected_numbers_leave_the_types_of_the_state_alone():
    optimizer, params = optim.inject_hyperparams(optim.adamw)(0.25), jnp.ones(2, jnp.bfloat16)
    first = optimizer.init(params)
    update, second = optimizer.update(params, first, params)
    assert ft.tree.map(ft.typeof, second) == ft.tree.map(ft.typeof, first)
    assert update.dtype == jnp.bfloat16 and update.tolist() == [-0.25, -0.25]


def test_a_guarded_step_takes_python_numbers():
    optimizer = optim.apply_if_finite(optim.sgd(0.5), 1)
    assert optimizer.update(4.0, optimizer.init(1.0))[0] == -2


def test_integer_logits_do_not_truncate_their_labels():
    found = optim.sigmoid_binary_cross_entropy(2, 0.5)
    np.testing.assert_allclose(found, np.logaddexp(0, 2) - 1, 1e-6)


def test_tree_functions_match_optax():
    x, y = draw(1), draw(2)
    calls = [("add", x, y, x), ("sub", x, y), ("scale", 2, x), ("add_scale", x, 3, y)]
    calls += [("vdot", x, y), ("norm", x), ("norm", x, 1, True), ("norm", x, "inf")]
    for name, *arguments in calls:
        found, expected = (getattr(o.tree, name)(*arguments) for o in (optim, optax))
        for a, b in zip(ft.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, 1e-5)
    with pytest.raises(KeyError, match="filtering"):
        optim.tree.get(optim.adam(optim.constant_schedule(0.1)).init(x), "count")


LOGITS, SHARES = np.random.default_rng(0).random((2, 3, 4), np.float32)
KEPT = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("l2_loss", (SHARES,)),
        ("huber_loss", (9 * SHARES,)),
        ("sigmoid_binary_cross_entropy", (SHARES,)),
        ("softmax_cross_entropy", (SHARES, 0)),
        ("softmax_cross_entropy", (SHARES, -1, KEPT)),
        ("softmax_cross_entropy_with_integer_labels", (np.array([2, 0, 1, 1]), 0)),
        ("softmax_cross_entropy_with_integer_labels", (np.array([3, 0, 1]), -1, KEPT)),
        ("smooth_labels", (0.1,)),
        ("cosine_similarity", (SHARES,)),
    ],
)
def test_losses_and_their_gradients_match_optax(name, arguments):
    def both(library, optimizers):
        loss = lambda x: getattr(optimizers, name)(x, *arguments)
        return lambda x: (loss(x), library.grad(lambda x: loss(x).sum())(x))

    logits = 9 * LOGITS - 4
    for a, b in zip(both(ft, optim)(logits), jax.jit(both(jax, optax))(logits)):
        np.testing.assert_allclose(a, b, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("linear_schedule", (1.0, 0.1, 6, 2)),
        ("polynomial_schedule", (1.0, 0.1, 2.5, 6)),
        ("cosine_decay_schedule", (2.0, 8, 0.1, 2.0)),
        ("warmup_constant_schedule", (0.0, 1.0, 4)),
        ("warmup_cosine_decay_schedule", (0.1, 1.0, 3, 9, 0.05, 1.5)),
        ("warmup_cosine_decay_schedule", (0.0, 1.0, 0, 9)),
        ("exponential_decay", (1.0, 2, 0.5, 1, True, 0.1)),
        ("exponential_decay", (1.0, 3, 2.0, 0, False, 5.0)),
        ("warmup_exponential_decay_schedule", (0.0, 1.0, 3, 2, 0.8)),
        ("piecewise_constant_schedule", (1.0, {7: 0.1, 3: 0.5})),
        ("cosine_onecycle_schedule", (10, 2.0)),
    ],
)
def test_schedules_match_optax(name, arguments):
    ours, steps = getattr(optim, name)(*arguments), np.arange(12, dtype=np.int32)
    expected = jax.vmap(getattr(optax, name)(*arguments))(steps)
    np.testing.assert_allclose([float(ours(int(step))) for step in steps], expected, 1e-5, 1e-6)
    np.testing.assert_allclose(ft.vmap(ours)(steps), expected, 1e-5, 1e-6)


def trained(learning_rate, start):
    optimizer = optim.chain(optim.clip_by_global_norm(2.0), optim.adamw(learning_rate))
    loss = lambda x: (x**4).sum()

    def step(carry, _):
        updates, state = optimizer.update(ft.grad(loss)(carry[0]), carry[1], carry[0])
        return (optim.apply_updates(carry[0], updates), state), None

    return loss(ft.lax.scan(step, (start, optimizer.init(start)), length=4)[0][0])


def test_a_training_run_can_be_mapped_and_differentiated():
    with ft.enable_x64():
        rates, start = jnp.array([0.01, 0.1]), jnp.array([1.0, -0.5])
        check_grads(trained, (rates[1], start), order=1)
        looped = [float(trained(rate, start)) for rate in rates]
        np.testing.assert_allclose(ft.vmap(trained, (0, None))(rates, start), looped, 1e-12)


def test_a_jitted_step_keeps_its_types_and_traces_once():
    optimizer, traces = optim.adamw(optim.cosine_decay_schedule(0.1, 9)), []
    params = {"half": jnp.ones(2, jnp.bfloat16), "complex": jnp.full(2, 3 + 4j, jnp.complex64)}

    @ft.jit
    def step(params, state):
        traces.append(None)
        updates, state = optimizer.update(params, state, params)
        return optim.apply_updates(params, updates), state

    first, state = step(params, optimizer.init(params))
    step(first, state)
    assert len(traces) == 1
    np.testing.assert_allclose(first["complex"], np.full(2, 2.94 + 3.92j), 1e-4)


def test_clipping_zero_gradients_has_a_finite_derivative():
    clip = lambda x: optim.clip_by_global_norm(1.0).update(x, optim.EmptyState())[0].sum()
    np.testing.assert_array_equal(ft.grad(clip)(jnp.zeros(2)), [1, 1])


def test_misuse():
    optimizer, params = optim.adamw(0.1), {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(params, optimizer.init(params))
    with pytest.raises(ValueError, match="state of 2 parts"):
        optimizer.update(params, optim.adam(0.1).init(params), params)
    with pytest.raises(ValueError, match="'w'"):
        optimizer.update({"v": jnp.ones(2)}, optimizer.init(params), params)
    with pytest.raises(ValueError, match="at least one step"):
        optim.warmup_cosine_decay_schedule(0.0, 1.0, 10, 10)
    with pytest.raises(ValueError, match="b2 must be"):
        optim.adam(0.1, b2=1.0)
    with pytest.raises(ValueError, match="max_norm must be"):
        optim.clip_by_global_norm(-1.0)
    with pytest.raises(ValueError, match="param_labels has"):
        optim.partition({"a": optimizer}, {"w": "b"}).init(params)
    with pytest.raises(ValueError, match="targets has"):
        optim.l2_loss(jnp.ones(3), jnp.ones((3, 1)))


def test_norms_of_half_precision_leaves_stay_in_range():
    x = jnp.array([300, 400], jnp.float16)
    first = lambda step: step.update(x, step.init(x), 2 * x)[0]
    found = [optim.global_norm(x), optim.tree.norm(x * 2**-20), optim.cosine_similarity(x, -x)]
    found += [first(optim.clip_by_global_norm(5.0))[0], first(optim.scale_by_trust_ratio())[0]]
    assert {value.dtype for value in found} == {x.dtype}
    np.testing.assert_allclose(found, [500, 500 / 2**20, -1, 3, 600], 1e-3)


def test_bias_is_corrected_in_the_precision_of_the_parameters():
    with ft.config.override("enable_x64", False):
        optimizer, x = optim.adam(1.0, eps=0.0), jnp.asarray(3, jnp.float64)
        np.testing.assert_allclose(optimizer.update(x, optimizer.init(x))[0], -1, 1e-12)


def test_no_joined_schedule_goes_unused():
    with pytest.raises(ValueError, match="need 2 boundaries"):
        optim.join_schedules([optim.constant_schedule(1)] * 3, [5])

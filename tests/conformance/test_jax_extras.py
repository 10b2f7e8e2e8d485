"""image, experimental and example_libraries, against JAX or closed forms."""

import importlib
import pickle

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.example_libraries import optimizers, stax
from functrace.experimental import io_callback
from functrace.experimental.ode import odeint

RANDOM = np.random.default_rng(0)


def assert_as_in_jax(module, program):
    """`program(library, module)` gives the same pytree on both."""
    jax = pytest.importorskip("jax")
    ours, theirs = (
        library.tree.leaves(
            program(library, importlib.import_module(f"{library.__name__}.{module}"))
        )
        for library in (ft, jax)
    )
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), 1e-4, 1e-5, strict=True)


def test_resizing():
    x = RANDOM.normal(size=(2, 7, 5)).astype(np.float32)

    def program(library, image):
        def resized(x):
            forms = [
                ("nearest", 1),
                ("bilinear", 1),
                ("cubic", 0),
                ("lanczos3", 1),
                ("lanczos5", 1),
            ]
            scale, shift = library.numpy.array([[0.6, 1.7], [1.2, -2.1]])
            moved = image.scale_and_translate(x, (2, 6, 6), (1, 2), scale, shift, "linear")
            return moved, [image.resize(x, (2, 3, 12), *form) for form in forms]

        return library.jit(resized)(x)

    assert_as_in_jax("image", program)


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos3"])
def test_a_negative_scale_mirrors_the_image(method):
    x = RANDOM.normal(size=8).astype(np.float32)
    for length in 4, 8, 16:
        found = ft.image.scale_and_translate(x, [length], [0], [-length / 8], [length], method)
        np.testing.assert_allclose(found, ft.image.resize(x, [length], method)[::-1], atol=1e-6)


def test_an_axis_that_is_not_resampled_keeps_its_length():
    with pytest.raises(ValueError, match="only the axes"):
        ft.image.scale_and_translate(np.ones((2, 2)), (7, 4), [1], [2], [0], "linear")


def test_optimizers_and_their_schedules():
    def program(library, o):
        schedules = [
            o.exponential_decay(0.1, 2, 0.5),
            o.inverse_time_decay(0.1, 2, 0.5, staircase=True),
            o.polynomial_decay(0.1, 2, 0.01, 2.0),
            o.piecewise_constant([1], [0.1, 0.01]),
        ]
        triples = [o.momentum(0.1, 0.9), o.nesterov(0.1, 0.9), o.adam(0.1), o.adamax(0.1)]
        makers = [o.sgd, o.adagrad, o.rmsprop, o.rmsprop_momentum]
        triples += [make(schedule) for make, schedule in zip(makers, schedules)]

        def trained(init, update, get_params):
            def step(count, state):
                grads = library.tree.map(library.numpy.sin, get_params(state))
                return update(count, o.clip_grads(grads, 1.0), state)

            start = init({"w": library.numpy.arange(3.0), "b": (library.numpy.ones(()),)})
            return get_params(library.lax.fori_loop(0, 4, step, start))

        return library.jit(lambda: [trained(*triple) for triple in triples])()

    assert_as_in_jax("example_libraries.optimizers", program)


@pytest.mark.rotating(3)
def test_stax():
    x = RANDOM.normal(size=(3, 8, 8, 2)).astype(np.float32)

    def program(library, s):
        pools = s.parallel(s.MaxPool((2, 2), (2, 2)), s.AvgPool((3, 3), (2, 2), "SAME"))
        init, apply = s.serial(
            *(s.Conv(3, (3, 3), padding="SAME"), s.BatchNorm(), s.Relu, s.FanOut(2), pools),
            *(s.FanInConcat(), s.ConvTranspose(2, (2, 2), (2, 2)), s.Flatten, s.Dropout(0.7)),
            *(s.shape_dependent(lambda shape: s.Dense(shape[1] // 32)), s.LogSoftmax),
        )

        def run(key):
            shape, params = init(key, (-1, 8, 8, 2))
            assert shape[1:] == (4,)
            flat = library.tree.map(library.numpy.ravel, params)  # JAX's shapes vary by release
            return flat, apply(params, x, rng=library.random.fold_in(key, 0))

        return library.jit(run)(library.random.key(1))

    assert_as_in_jax("example_libraries.stax", program)


def test_odeint_and_its_gradients_match_a_closed_form():
    def solved(start, times, rate, drive):
        field = lambda y, t, rate: {"x": -rate * y["x"], "z": drive * jnp.cos(t) + 0 * y["z"]}
        return odeint(field, {"x": start, "z": 0.0}, times, rate)

    def exact(start, times, rate, drive):
        x = start * jnp.exp(-rate * (times - times[0]))[:, None]
        return {"x": x, "z": drive * (jnp.sin(times) - jnp.sin(times[0]))}

    def with_gradients(function):
        result, pull_back = ft.vjp(function, *arguments)
        return ft.tree.leaves((result, pull_back(ft.tree.map(jnp.cos, result))))

    # From 0 the first solution is constant, so only the adjoint's own steps can get its gradient.
    for start in [1.0, -2.0], [0.0, 0.0]:
        arguments = jnp.array(start), jnp.array([0.5, 0.6, 2.0, 4.0]), 1.3, float(start[0])
        for found, expected in zip(with_gradients(solved), with_gradients(exact), strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_odeint_maps_and_gives_nan_where_it_cannot_go_on():
    solve = lambda y0: odeint(lambda y, t: y * y, y0, jnp.array([0.0, 0.5, 2.0]), rtol=1e-6)
    found = ft.vmap(solve)(jnp.array([0.25, 1.0]))
    np.testing.assert_allclose(found, [[0.25, 2 / 7, 0.5], [1, 2, np.nan]], 1e-4)


def test_odeint_takes_slopes_in_other_containers():
    times = jnp.array([0.0, 1.0])
    end = lambda a: odeint(lambda y, t: [y[1], -y[0]], jnp.array([a, 0.0]), times)[1, 0]
    np.testing.assert_allclose(ft.grad(end)(1.0), np.cos(1), 1e-5)
    with pytest.raises(TypeError, match="`y0` is real"):
        odeint(lambda y, t: 1j * y, 1.0, times)
    with pytest.raises(ValueError, match="2 slopes for 3"):
        odeint(lambda y, t: y[:2], jnp.ones(3), times)


def test_batch_norm_counts_axes_from_the_end():
    (init, apply), x = stax.BatchNorm((0, -2)), RANDOM.normal(size=(3, 2, 4))
    found = apply(init(ft.random.key(0), x.shape)[1], x)
    np.testing.assert_allclose(found, (x - x.mean((0, 1))) / x.std((0, 1)), 1e-3)


def test_an_unpacked_optimizer_state_survives_pickling():
    init, update, get_params = optimizers.momentum(0.5, 0.5)
    saved = pickle.dumps(optimizers.unpack_optimizer_state(update(0, {"w": 2.0}, init({"w": 3.0}))))
    state = optimizers.pack_optimizer_state(pickle.loads(saved))
    assert get_params(update(1, {"w": 0.0}, state)) == {"w": 1.5}


def test_adam_moves_parameters_in_which_its_decay_rounds_to_one():
    (init, update, get_params), x = optimizers.adam(0.5), jnp.ones((), jnp.bfloat16)
    np.testing.assert_allclose(float(get_params(update(0, 3 * x, init(x)))), 0.5, 1e-2)


def test_each_piece_of_a_schedule_needs_a_value():
    with pytest.raises(ValueError, match="n \\+ 1"):
        optimizers.piecewise_constant([1, 2], [1.0, 2.0])


def test_io_callback_runs_in_order_even_if_its_result_is_unused():
    seen = []

    def note(x):
        seen.append(int(x))
        return np.int32(len(seen))

    def function(x):
        io_callback(note, x, x)
        return io_callback(note, x, x) + io_callback(note, x, x + 1, ordered=True)

    assert ft.jit(function)(7) == 5 and seen == [7, 7, 8]
    assert ft.vmap(lambda x: io_callback(note, x, x))(jnp.arange(2)).tolist() == [4, 5]


def test_idioms_of_older_scripts():
    x = jnp.array([3.0, -1.0])
    assert np.take(x, [1]).tolist() == [-1]
    assert ft.lax.cond(False, x, jnp.abs, 2 * x, jnp.negative).tolist() == [-6, 2]
    assert ft.lax.broadcast_like(1.0, x).tolist() == [1, 1]
    assert [e.primitive.name for e in ft.make_jaxpr(jnp.sin)(x).jaxpr.eqns] == ["sin"]
    assert ft.typeof(x).sharding.mesh.empty and ft.config.x64_enabled is False

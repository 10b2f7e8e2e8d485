"""Short tracebacks, debug_nans, debug.check, and the two warnings."""

import inspect
import re
import traceback
import warnings

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, errors, lax, random
from functrace.core.errors import is_ours
from tests.support.backends import EMITTERS, emitting

KEY, RAW = random.key(0), random.PRNGKey(0)


def marked_line(function):
    """`file:line` of the line of `function` that ends in "# here"."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (n for n, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return f"{__file__}:{first + offset}"


def frames_of(function, *args):
    with ft.config.override("traceback_filtering", "auto"), pytest.raises(Exception) as caught:
        function(*args)
    return traceback.extract_tb(caught.tb)[1:]


def deeply(body):
    loop = lambda x: lax.scan(lambda c, _: (lax.cond(True, body, body, c), None), x, length=2)[0]
    return ft.jit(ft.vmap(ft.grad(ft.checkpoint(lambda x: loop(x).sum()))))


def test_an_eager_function_leaves_its_inner_frames_out():
    with ft.config.override("traceback_filtering", "auto"), pytest.raises(TypeError) as caught:
        jnp.matmul(jnp.ones(3), jnp.ones(4))
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
    assert sum(map(is_ours, frames)) <= 1


@pytest.mark.parametrize("body", [lambda x: x + jnp.ones(5), lambda x: x[7], lambda x: {}["k"]])
def test_a_traceback_has_the_users_frames_and_at_most_one_of_ours(body):
    frames = frames_of(deeply(body), jnp.ones((2, 3)))
    assert frames[-1].lineno == body.__code__.co_firstlineno
    assert sum(frame.filename != __file__ for frame in frames) <= 1


def test_an_eager_error_has_few_frames():
    assert len(frames_of(lambda: jnp.ones(3) + jnp.ones(4))) <= 1 + 3


def test_an_error_that_may_be_a_bug_of_ours_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("functrace.transforms.jit.compile.simplify", None)
    assert frames_of(ft.jit(lambda x: x), 1.0)[-1].filename.endswith("compile.py")


def wrong_callback(x):
    return ft.pure_callback(lambda x: np.ones(2, "f"), x, x)  # here


def huge_scan(x):
    return lax.scan(lambda c, _: (c, c), x, None, 2**55)  # here


def formatting(x):
    return f"{x[0]:.2f}"  # here


@pytest.mark.parametrize(
    "function, kind, text",
    [
        (wrong_callback, ValueError, "promised float32"),
        (ft.jit(wrong_callback), ValueError, "promised float32"),
        (huge_scan, MemoryError, "Cannot allocate"),
        (ft.jit(formatting), errors.TracedValueError, r'debug.print\("{:.2f}"'),
        (ft.jit(ft.grad(formatting)), errors.TracedValueError, "debug.print"),
    ],
)
def test_an_error_names_the_line_on_a_first_call_and_a_repeat(function, kind, text):
    for _ in range(2):
        with ft.config.override("traceback_filtering", "auto"), pytest.raises(kind) as caught:
            function(jnp.ones(3))
        assert caught.match(text) and marked_line(function) in str(caught.value)
        assert sum(is_ours(frame) for frame, _ in traceback.walk_tb(caught.tb)) <= 1


def test_filtering_can_be_turned_off():
    with ft.config.override("traceback_filtering", "off"), pytest.raises(TypeError) as caught:
        deeply(lambda x: x + jnp.ones(5))(jnp.ones((2, 3)))
    assert len(traceback.extract_tb(caught.tb)) > 20


def test_a_python_float_argument_is_named_at_the_width_that_the_user_sees():
    with pytest.raises(errors.TracedValueError, match=r"argument rate \(float32\[\]\)"):
        ft.jit(lambda rate: 1 if rate > 0 else 2)(0.1)
    with pytest.raises(errors.TracedValueError, match=r"argument rate \(float32\[\]\)"):
        ft.grad(lambda rate: float(rate))(0.1)


def forward_nan(x):
    y = x - 2
    z = jnp.log(y)  # here
    return jnp.sum(z * z)


def backward_nan(x):
    y = (x - 1) ** 2
    z = jnp.sqrt(y * 0 + y)  # here
    return jnp.sum(z * 0)


def in_scan(function):
    return lambda x: lax.scan(lambda total, _: (total + function(x), None), 0.0, length=3)[0]


SURROUNDINGS = {
    "eager": lambda f: f,
    "jit": ft.jit,
    "jit of jit": lambda f: ft.jit(ft.jit(f)),
    "vmap": lambda f: ft.jit(lambda x: ft.vmap(f)(x[None]).sum()),
    "scan": in_scan,
}


@pytest.mark.parametrize("around", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_debug_nans_names_the_line_and_the_operation(around):
    x = jnp.array([3.0, 1.0])
    with ft.debug_nans(), pytest.raises(FloatingPointError) as caught:
        around(forward_nan)(x)
    assert str(caught.value).startswith(f"log made a NaN.\n  at {marked_line(forward_nan)}")
    assert "log(-1.0)" in str(caught.value)
    for gradient in ft.grad(around(backward_nan)), ft.jit(ft.grad(around(backward_nan))):
        with ft.debug_nans(), pytest.raises(FloatingPointError) as caught:
            gradient(x)
        assert "made a NaN in the derivative of sqrt (backward pass)" in str(caught.value)
        assert marked_line(backward_nan) in str(caught.value)


def test_debug_nans_applies_to_what_was_compiled_before():
    compiled = ft.jit(forward_nan)
    assert np.isnan(compiled(jnp.ones(2)))
    with ft.debug_nans(), pytest.raises(FloatingPointError):
        compiled(jnp.ones(2))


def test_debug_nans_passes_over_a_nan_that_compiled_code_discards():
    def function(x, y):
        harmless = jnp.where(x > 0, jnp.log(x), 0.0)
        return harmless + jnp.sqrt(y)  # here

    x = jnp.array([-1.0, 1.0])
    with ft.debug_nans():
        assert ft.jit(function)(x, 4.0).tolist() == [2, 2]
        place = re.escape(marked_line(function))
        with pytest.raises(FloatingPointError, match=f"sqrt made .*\n  at {place}"):
            ft.jit(function)(x, -4.0)


def test_debug_nans_passes_over_a_nan_inside_a_function_of_the_library():
    never = jnp.full(2, -jnp.inf)
    with ft.debug_nans():
        for _ in range(3):
            assert jnp.isclose(never, never).all()
            assert (ft.nn.softmax(never, where=False) == 0).all()
            with pytest.raises(FloatingPointError, match="sub made a NaN"):
                ft.nn.softmax(never)


def test_debug_nans_tells_of_a_nan_in_the_arguments_and_does_not_repeat_effects():
    calls = []

    def function(x):
        debug.callback(calls.append, x)
        return x + 1

    with ft.debug_nans(), pytest.raises(FloatingPointError, match="add was given a NaN"):
        ft.jit(function)(np.array([1.0, np.nan]))
    assert len(calls) == 1


def checked_log(x):
    debug.check(x > 0, "{name} is {}", x, name="x")  # here
    return jnp.log(x)


@pytest.mark.parametrize("emitter", EMITTERS)
def test_check_raises_from_a_compiled_loop(emitter):
    loop = lambda x, steps: lax.fori_loop(0, steps, lambda _, x: checked_log(x), x)
    function = ft.jit(loop)
    with emitting(emitter, lambda: function.lower(3.0, 2)):
        np.testing.assert_allclose(function(3.0, 3), np.log(np.log(np.log(3))), 1e-5)
        place = re.escape(marked_line(checked_log))
        with pytest.raises(errors.CheckError, match=rf"x is -2.36\d*\n  at {place}"):
            function(3.0, 4)


@pytest.mark.parametrize("outer", [lambda f: f, ft.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, ft.grad, lambda f: ft.grad(ft.checkpoint(f)), lambda f: ft.grad(ft.grad(f))],
)
def test_check_under_transforms_reports_the_first_failing_lane(outer, transform):
    function, x = outer(ft.vmap(transform(checked_log))), jnp.array([1.0, 2.0, 4.0])
    np.testing.assert_allclose(function(x), ft.vmap(transform(jnp.log))(x), 1e-6)
    with pytest.raises(errors.CheckError, match=r"x is -1\.0"):
        function(jnp.array([1.0, -1.0, -2.0]))


def test_check_is_silent_in_lanes_that_do_not_reach_it():
    branch = lambda x: lax.cond(x > 0, checked_log, jnp.abs, x)
    loop = lambda x: lax.while_loop(lambda x: x > 0, checked_log, x)
    for function, expected in (branch, [2, 0]), (loop, [-2, 0]):
        assert ft.jit(ft.vmap(function))(jnp.array([-2.0, 1.0])).tolist() == expected


def test_check_takes_arrays_and_plain_messages():
    with pytest.raises(errors.CheckError, match=r"not in \{0, 1\}"):
        ft.jit(lambda x: debug.check(x < 2, "not in {0, 1}"))(jnp.arange(3))
    with pytest.raises(TypeError, match="must be boolean"):
        debug.check(jnp.ones(()), "a float")


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return caught


DTYPES = ["int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "float32", "bool"]
STEPS = [object() for _ in range(9)]


@pytest.mark.parametrize(
    "arguments, name, advice",
    [
        (lambda n: ({"x": np.ones(2, DTYPES[n]), "y": 1.0}, 0), "batch['x']", "one dtype"),
        (lambda n: (1.0, n + 0.5), "step", "out of static_argnums"),
        (lambda n: (1.0, STEPS[n]), "step", "Make it once"),
        (lambda n: ([1.0] * (n + 1), 0), "batch", "structure fixed"),
    ],
)
def test_recompiling_warns_once_with_the_argument_and_advice(arguments, name, advice):
    total = lambda batch, step: sum(map(jnp.sum, ft.tree.leaves(batch))) + 1
    function = ft.jit(total, static_argnames="step")
    assert not warnings_of(lambda: [function(*arguments(n % 4)) for n in range(12)])
    (warning,) = warnings_of(lambda: [function(*arguments(n)) for n in range(9)])
    assert warning.category is errors.RecompilationWarning and warning.filename == __file__
    assert f"argument {name} keeps changing" in str(warning.message)
    assert advice in str(warning.message)


def test_new_sizes_warn_only_if_they_cannot_share_code():
    calls = lambda function: [function(np.ones(n)) for n in range(20, 30)]
    assert not warnings_of(lambda: calls(ft.jit(lambda x: x + 1)))
    with ft.config.override("check_memory", True):
        (warning,) = warnings_of(lambda: calls(ft.jit(lambda x: x + 2)))
    assert "Pad it to a few sizes" in str(warning.message)


def test_no_warning_for_a_function_that_is_inlined_or_if_turned_off():
    inner = ft.jit(lambda x: x[0] + 1)
    assert not warnings_of(ft.jit(lambda: [inner([1.0] * n) for n in range(1, 12)]))
    with ft.config.override("warn_recompiles", False):
        assert not warnings_of(lambda: [inner([1.0] * n) for n in range(1, 10)])


def test_jit_applied_again_to_a_function_does_not_trace_again():
    traced = []
    function = lambda x: traced.append(x) or x + 1
    assert [ft.jit(function)(n).item() for n in range(3)] == [1, 2, 3]
    assert len(traced) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda key: [random.normal(key), random.uniform(key), random.normal(key)],
        lambda key: [random.split(key), random.randint(key, (), 0, 9)],
        lambda key: [random.randint(key, (), 1, 7) for _ in range(2)],
        lambda key: [random.permutation(key, 5), random.randint(key, (5,), 0, 9)],
        lambda key: [random.normal(random.split(key)[1]) for _ in range(2)],
        lambda key: [ft.vmap(random.normal)(random.split(key)) for _ in range(2)],
        lambda key: [ft.nn.dropout(key, x, 0.5) for x in jnp.ones((2, 3))],
        lambda key: ft.tree.map(lambda x: x + random.normal(key, x.shape), [jnp.ones(3)] * 2),
        lambda key: [random.normal(keys[1]) for keys in [random.split(key)] * 2],
        lambda key: [random.bernoulli(random.key_data(key)[:]), *map(random.bits, [key, key])],
        lambda key: [random.normal(random.fold_in(key, 1)) for _ in range(2)],
        lambda key: [random.normal(random.fold_in(key, n)) for n in [jnp.arange(2)[1]] * 2],
        lambda key: lax.scan(lambda c, _: (c, random.normal(key)), 0, None, 3),
        lambda key: lax.scan(lambda k, _: (k, random.gamma(k, 2.0)), key, None, 3),
        lambda key: lax.scan(lambda k, _: (k, random.normal(random.split(k)[1])), key, None, 3),
        lambda key: lax.fori_loop(0, 3, lambda i, x: x + random.normal(KEY), 0.0),
        lambda key: lax.fori_loop(
            0, 3, lambda i, x: x * ft.jit(lambda k: random.normal(k))(RAW), 0.0
        ),
        lambda key: lax.while_loop(lambda x: x < 9, lambda x: x + random.uniform(key), 0.0),
        lambda key: lax.while_loop(jnp.isfinite, lambda x: x + random.t(key, 3), 0.0, max_steps=3),
    ],
)
def test_a_reused_key_warns_once(function):
    trace = lambda: ft.eval_shape(function, random.key(0))
    with ft.config.override("warn_key_reuse", False):
        assert not warnings_of(trace)
    (warning,) = warnings_of(lambda: (trace(), trace()))
    assert warning.category is errors.KeyReuseWarning
    assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "alike",
    [
        lambda key, a: a[random.permutation(key, len(a))],
        lambda key, a: random.permutation(key, a),
        lambda key, a: random.choice(key, a, (3,)),
        lambda key, a: a[random.choice(key, len(a), (3,), p=jnp.ones(len(a)))],
        lambda key, a: a[random.randint(key, (3,), 0, len(a))],
        lambda key, a: ft.jit(lambda a, i: a[i])(a, random.randint(key, (3,), 0, len(a))),
        lambda key, a: a[random.categorical(key, jnp.zeros(len(a)), shape=(3,))],
        lambda key, a: a[jnp.argsort(random.uniform(key, (len(a),)))],
        lambda key, a: lax.dynamic_slice_in_dim(a, random.randint(key, (), 0, 3), 2),
        lambda key, a: jnp.where(random.bernoulli(key), a[::-1], a),
        lambda key, a: lax.cond(random.bernoulli(key), jnp.flip, lambda a: a, a),
        lambda key, a: a[random.permutation(random.split(key)[1], len(a))],
        lambda key, a: a + random.normal(random.split(key, 3)[a.ndim - 1]),
    ],
)
def test_a_draw_that_picks_alike_from_several_arrays_does_not_warn(alike):
    batch = [jnp.ones((5, 2)), jnp.arange(5), jnp.ones((5, 2, 2))]
    function = lambda key: ft.tree.map(lambda a: alike(key, a), batch)
    for key in random.key(0), random.PRNGKey(0):
        assert not warnings_of(lambda key=key: ft.eval_shape(function, key))


def test_proper_uses_of_keys_do_not_warn():
    def function(key, x):
        first, second, third, fourth = random.split(key, 4)
        folded = [random.normal(random.fold_in(first, n)) for n in range(2)]
        either = lax.cond(x > 0, lambda: random.normal(second), lambda: random.uniform(second))
        again = ft.grad(ft.checkpoint(lambda x: jnp.sin(x * random.normal(third))))(x)
        return folded, either, again, random.normal(random.clone(fourth)), random.normal(fourth)

    for key in random.key(0), random.PRNGKey(0):
        assert not warnings_of(lambda key=key: ft.eval_shape(function, key, 1.0))


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, i: random.normal(random.fold_in(key, i)),
        lambda key, i: random.normal(random.fold_in(random.split(key)[0], i)),
        lambda key, i: random.gamma(random.split(key, 3)[i], 2.0),
        lambda key, i: lax.dynamic_slice(random.permutation(key, 6), [2 * i], [2]).sum(),
        lambda key, i: (i + random.normal(key, (3,)))[i],
        lambda key, i: jnp.roll(random.normal(key, (3,)), i)[0],
        lambda key, i: ft.checkpoint(lambda x: x[i])(random.normal(key, (3,))),
        lambda key, i: ft.nn.one_hot(i, 3) @ random.normal(key, (3,)),
        lambda key, i: jnp.where(i == 0, random.normal(key), 0),
        lambda key, i: lax.cond(i == 0, lambda x: x, lambda x: 0.0, random.normal(key)),
        lambda key, i: random.normal(random.key(random.randint(key, (), 0, 99) + i)),
        lambda key, i: random.normal(random.clone(key)),
        lambda key, i: random.normal(random.clone(random.split(key)[0])),
        lambda key, i: ft.jit(ft.grad(lambda x, k: x * random.normal(random.clone(k))))(1.0, key),
        lambda key, i: random.normal(random.key(0)),
        lambda key, i: random.normal(ft.experimental.io_callback(lambda: RAW, RAW)),
    ],
)
def test_a_loop_that_may_be_right_does_not_warn(draw):
    for key in KEY, RAW:
        loop = lambda key: lax.fori_loop(0, 3, lambda i, x: x + draw(key, i), 0.0)
        assert not warnings_of(lambda key=key, loop=loop: ft.eval_shape(loop, key))


def test_a_map_a_single_step_and_a_solver_may_share_a_key():
    def function(key, x):
        noisy = lambda x: ((x - random.normal(key)) ** 2).sum()
        once = lax.scan(lambda c, _: (noisy(c), None), 0.0, None, 1)
        return lax.map(noisy, x), once, ft.optim.minimize(noisy, x).x

    assert not warnings_of(lambda: ft.eval_shape(function, KEY, jnp.ones(3)))


@pytest.mark.parametrize(
    "run",
    [
        lambda rate: ft.jit(lambda x: x * rate)(1.0),
        lambda rate: lax.fori_loop(0, 3, lambda i, x: x * rate, 1.0),
    ],
)
def test_closing_over_ever_new_floats_warns_once(run):
    assert not warnings_of(lambda: [run(n % 3 + 0.5) for n in range(20)])
    (warning,) = warnings_of(lambda: [run(n + 0.5) for n in range(20)])
    assert warning.category is errors.RecompilationWarning
    assert (warning.filename, warning.lineno) == (__file__, run.__code__.co_firstlineno)
    assert ".5, then 1" in str(warning.message)

"""Refs under each transform do what NumPy's arrays do in plain Python."""

import copy

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.errors import LeakedTracerError

X = np.array([1.0, -2.0, 3.0], np.float32)
with_and_without_jit = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])


def test_a_jitted_function_sees_each_write_and_traces_once():
    total, traces = ft.new_ref(0.0), []

    @ft.jit
    def step(state, rate):
        traces.append(None)
        state["w"][1:] *= rate[...]
        total[...] += state["w"][...].sum()
        return total[...]

    first, second, rate = ft.new_ref(X), ft.new_ref(-X), ft.new_ref(2.0)
    before = first[...]
    assert step({"w": first}, rate) == 3
    rate[...] = 10
    assert step({"w": second}, rate) == -8 and step({"w": first}, rate) == 13 and len(traces) == 1
    assert first[...].tolist() == [1, -40, 60] and second[...].tolist() == [-1, 20, -30]
    assert before.tolist() == X.tolist()


def test_a_write_under_jit_is_in_place_and_spares_what_was_read():
    start = jnp.zeros(5000)
    ref, put = ft.new_ref(start), ft.jit(lambda ref, i: ref.addupdate(1.0, i))
    put(ref, 0)
    address = ref[...].unsafe_buffer_pointer()
    put(ref, 1)
    assert ref[...].unsafe_buffer_pointer() == address
    part, twin = ref[:3], copy.deepcopy(ref)
    put(ref, 2)
    assert part.tolist() == twin[:3].tolist() == [1, 1, 0] and not start.any() and ref[2] == 1


def mixed(x, new_ref, fori_loop, while_loop, switch, wrap):
    total, log, scale = new_ref(x[0] * 0), new_ref(x * 0), new_ref(x[2])

    def add(i):
        total[...] += scale[...] * x[i]

    def note(i):
        log[i] = total[...] * x[i]
        scale[...] = scale[...] * 0.5

    def step(i, carry):
        switch(i % 3, [add, wrap(note), lambda i: None], i)
        add(i)
        return carry + scale[...]

    def shrink(count):
        total[...] *= 0.5
        return count + 1

    carry = fori_loop(0, 3, step, x[1])
    count = while_loop(lambda _: total[...] > 1, shrink, 0)
    return carry * count + total[...] + log[...].sum()


def in_python(x):
    def fori_loop(lower, upper, step, carry):
        for i in range(lower, upper):
            carry = step(i, carry)
        return carry

    def while_loop(test, step, carry):
        return while_loop(test, step, step(carry)) if test(carry) else carry

    switch = lambda i, branches, *operands: branches[i](*operands)
    return mixed(np.float64(x), np.array, fori_loop, while_loop, switch, lambda f: f)


@pytest.mark.parametrize("inner", [ft.jit, ft.checkpoint])
def test_loops_and_branches_with_their_derivatives(inner):
    f = lambda x: mixed(x, ft.new_ref, lax.fori_loop, lax.while_loop, lax.switch, inner)
    xs = np.stack([X, X * 1.3 + 2])
    values, gradients = ft.jit(ft.vmap(ft.value_and_grad(f)))(xs)
    np.testing.assert_allclose(values, list(map(in_python, xs)), rtol=1e-5)
    slopes = [[(in_python(x + h) - in_python(x - h)) / 2e-6 for h in np.eye(3) * 1e-6] for x in xs]
    np.testing.assert_allclose(gradients, slopes, rtol=1e-4)


@with_and_without_jit
def test_a_gradient_keeps_the_writes_of_its_forward_pass(wrap):
    mean, weight = ft.new_ref(0.0), ft.new_ref(3.0)

    def loss(x, mean):
        mean[...] += x.mean()
        return (weight[...] * x * x).sum()

    gradient = wrap(ft.grad(loss))
    assert gradient(X, mean).tolist() == (6 * X).tolist()
    weight[...] = 1
    assert gradient(2 * X, mean).tolist() == (4 * X).tolist() and mean[...] == 2
    assert ft.eval_shape(loss, X, mean).shape == () and mean[...] == 2


@with_and_without_jit
def test_vmap_and_scan_give_a_ref_to_each_slice(wrap):
    def scale(column, factor):
        column[...] *= factor

    def accumulate(total, row):
        row[...] += total
        return row[...], None

    table = ft.new_ref(np.ones((2, 3), np.float32))
    wrap(lambda: ft.vmap(scale, (1, 0))(table, X))()
    wrap(lambda: lax.scan(accumulate, jnp.zeros(3), table))()
    np.testing.assert_array_equal(table[...], [X, 2 * X])


def leaked(_):
    made = []
    ft.jit(lambda x: made.append(ft.new_ref(x)))(X)
    made[0][0]


def counting(ref):
    ref[0] += 1
    return ref[0] < 5


@pytest.mark.parametrize(
    ("error", "use"),
    [
        (ValueError, lambda r: r.__setitem__(0, jnp.int32(1))),
        (ValueError, lambda r: (ft.freeze(r), r[0])),
        (ValueError, lambda r: ft.jit(lambda a, b: a[0])(r, r)),
        (ValueError, lambda r: ft.jit(lambda a: a[0] + r[0])(r)),
        (ValueError, lambda r: ft.vmap(lambda a: a[...] + r[0])(r)),
        (ValueError, lambda r: ft.vmap(r.addupdate)(X)),
        (TypeError, lambda r: ft.jit(lambda: r)()),
        (ft.errors.TracedValueError, lambda r: ft.jit(lambda: 1 if r[0] else 0)()),
        (NotImplementedError, lambda r: ft.make_jaxpr(lambda: r[0])()),
        (NotImplementedError, lambda r: lax.while_loop(lambda _: counting(r), lambda c: c, 0)),
        (LeakedTracerError, leaked),
    ],
)
def test_what_would_give_a_stale_or_ambiguous_value_raises(error, use):
    with pytest.raises(error):
        use(ft.new_ref(X))

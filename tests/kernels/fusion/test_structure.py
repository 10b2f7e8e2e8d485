"""The shape of compiled programs: how many kernels, which copies, and whose memory."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.ir.loop import Store, walk
from functrace.kernels.ir.plan import Launch, Repeat, While, all_steps
from functrace.kernels.runtime import executable
from tests.support.backends import plan_of


def softmax(xp, x):
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(xp, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * x[0] + 1


def views(xp, x):
    return xp.tanh(x.T[::-1].reshape(-1)[3::2]) * 2


@pytest.mark.parametrize("function", [softmax, layer_norm, views])
@pytest.mark.parametrize("shape", [(300, 257), (8, 40, 10)])
def test_plain_operations_fuse_into_one_kernel(function, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    bound = lambda x: function(jnp, x)
    plan = plan_of(bound, x)
    assert len(plan.steps) == 1 and not plan.scratch_size
    np.testing.assert_allclose(ft.jit(bound)(x), function(np, x.astype(float)), 1e-5, 1e-5)


def test_each_step_of_a_periodic_stencil_is_one_kernel():
    step = lambda xp, x: sum(xp.roll(x, k, axis) for k in (1, -1) for axis in (0, 1)) / 4
    function = lambda x: lax.fori_loop(0, 8, lambda _, y: step(jnp, y), x)
    x = np.random.default_rng(0).normal(size=(48, 64)).astype(np.float32)
    (loop,) = (s for s in plan_of(function, x).steps if isinstance(s, Repeat))
    assert loop.count * len(loop.body) == 8
    found = ft.jit(function)(x)
    for _ in range(8):
        x = step(np, x.astype(float))
    np.testing.assert_allclose(found, x, atol=1e-6)


def _set_row(i, x):
    return x.at[i + 1].set(x[i] + 1)


LOOPS = {
    "fori": lambda x: lax.fori_loop(0, 99, _set_row, x),
    "while": lambda x: lax.fori_loop(0, x[0, 0].astype(int) + 99, _set_row, x),
    "branch": lambda x: lax.fori_loop(
        0, 99, lambda i, x: lax.cond(x[i, 0] < 0, lambda i, x: x, _set_row, i, x), x
    ),
    "stack": lambda x: lax.scan(lambda row, _: (row[::-1] + 1, row), x[0], length=100)[1],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_pass_of_a_loop_copies_no_carry(name):
    x = jnp.zeros((100, 200))
    loops = [s for s in plan_of(LOOPS[name], x).steps if isinstance(s, (Repeat, While))]
    kernels = [step.kernel for step in all_steps(loops) if isinstance(step, Launch)]
    assert kernels and max(kernel.work for kernel in kernels) < x.size // 2
    np.testing.assert_array_equal(ft.jit(LOOPS[name])(x)[:, 7], np.arange(100))


def test_a_repeat_call_neither_traces_nor_compiles(monkeypatch):
    traces = []
    function = ft.jit(lambda tree, y: traces.append(1) or tree["x"] * y)
    assert function({"x": jnp.ones(3)}, 2.0).sum() == 6
    monkeypatch.delattr(executable.Executable, "__init__")
    assert function({"x": jnp.full(3, 2.0, "float32")}, 3.0).sum() == 18
    assert function({"x": np.ones(3, np.float32)}, 4.0).sum() == 12
    assert len(traces) == 1


def test_a_donated_array_is_updated_where_it_lies():
    update = lambda x, i: x.at[i].add(1.0)
    x = ft.jit(lambda: jnp.zeros(5000))()
    (kernel,) = plan_of(update, x, 7, donate_argnums=0).kernels
    assert sum(isinstance(s, Store) for s in walk(kernel.statements)) == 1 and kernel.work < 100
    address = x.handle
    y = ft.jit(update, donate_argnums=0)(x, 7)
    assert y.handle == address and y[7] == y.sum() == 1
    with pytest.raises(RuntimeError, match="donated"):
        x + 1


@pytest.mark.parametrize("keep", [np.asarray, lambda x: x[::-1][::-1], lambda x: x.reshape(1, -1)])
def test_donation_spares_a_view(keep):
    step = ft.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jnp.zeros(5000))
    view = keep(x)
    assert (step(x) == 2).all() and (view == 1).all()


def test_donation_spares_the_same_array_in_another_place():
    x = ft.jit(lambda: jnp.arange(5000.0))()
    result = ft.jit(lambda x, y: x + y[::-1], donate_argnums=0)(x, x)
    assert (result == 4999).all()


def test_an_array_that_is_donated_and_also_read_keeps_its_memory_for_the_call():
    def scribble(flag):
        [ft.jit(jnp.negative)(np.ones(5000, "f")) for _ in range(8)]  # these take any freed block
        return flag

    def read_late(x, y):
        return x + y[::-1] * ft.pure_callback(scribble, x[0], x[1])

    x = ft.jit(lambda: jnp.arange(5000.0))()
    assert (ft.jit(read_late, donate_argnums=0)(x, x) == 4999).all() and x.is_deleted()


def test_donation_spares_a_numpy_argument():
    x = np.zeros(5000, np.float32)
    assert (ft.jit(lambda x: x + 1, donate_argnums=0)(x) == 1).all() and not x.any()


OVERLAPS = {
    "forwards": (np.s_[1:], np.s_[:-1]),
    "backwards": (np.s_[:-3], np.s_[3:]),
    "reversed": (np.s_[:], np.s_[::-1]),
    "spread": (np.s_[::2], np.s_[:50]),
    "permuted": (np.arange(100) * 7 % 100, np.s_[:]),
}


@pytest.mark.parametrize("name", OVERLAPS)
@pytest.mark.parametrize("method", ["set", "add"])
def test_an_update_in_place_reads_before_it_writes(name, method):
    target, source = OVERLAPS[name]
    expected = np.arange(10_000, dtype=np.int32).reshape(100, 100)
    x = jnp.array(expected)
    for _ in range(3):
        expected[target] = expected[source].copy() + expected[target] * (method == "add")
        expected = expected.T + 1
    step = lambda _, x: getattr(x.at[target], method)(x[source]).T + 1
    loop = ft.jit(lambda x: lax.fori_loop(0, 3, step, x), donate_argnums=0)
    np.testing.assert_array_equal(loop(x), expected)


def test_results_share_no_memory_and_are_never_overwritten(cpu_code):
    constant, x = jnp.arange(3000.0), np.ones(3000, np.float32)
    function = ft.jit(lambda x: (x, x, x.reshape(3, -1), x + 1, x + 1, constant))
    first = [np.asarray(result) for result in function(x)]
    x[:] = 5
    for _ in range(3):
        function(x)
    assert [result.flat[2] for result in first] == [1, 1, 1, 2, 2, 2]
    for n, result in enumerate(first):
        assert not any(np.shares_memory(result, other) for other in (x, *first[:n]))

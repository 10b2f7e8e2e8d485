"""Compiled code among threads, child processes and signals, and over a long life."""

import concurrent.futures
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.support.processes import posix


def test_eight_threads_trace_compile_and_call_at_once():
    x = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)
    shared, start = ft.jit(lambda x, k: (x * k) @ x), threading.Barrier(8)

    def work(k):
        start.wait()
        own = ft.jit(ft.grad(lambda x: lax.fori_loop(0, 2, lambda _, y: y * k, x).sum()))
        return [(own(x), shared(x, k)) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for k, results in enumerate(threads.map(work, range(8))):
            for gradient, product in results:
                assert (gradient == k * k).all()
                np.testing.assert_allclose(product, k * x.astype(float) @ x, atol=1e-3)


def test_the_number_of_threads_changes_no_bit():
    x = np.random.default_rng(0).normal(size=(2000, 300)).astype(np.float32)
    found = set()
    for threads in 1, 2, 5:
        with ft.config.override("device", "cpu"), ft.config.override("num_threads", threads):
            results = ft.jit(lambda x: (x.sum(), x.sum(0), x.T @ x, x.ravel().cumsum()))(x)
        found.add(b"".join(np.asarray(result).tobytes() for result in results))
    assert len(found) == 1


CHILDREN = """
import multiprocessing, os, threading, time
import functrace as ft, functrace.numpy as jnp

total = ft.jit(lambda x: jnp.tanh(x * 0).sum() + x.sum())

def work(n):
    return int(total(jnp.ones((999, 500))) + ft.jit(lambda x: x * n)(1))

def keep_busy():
    for n in range(10**9):
        work(n % 50)

if __name__ == "__main__":
    assert work(0) == 499_500
    threading.Thread(target=keep_busy, daemon=True).start()  # at each fork, and at exit
    for method in "fork", "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map_async(work, [77, 78]).get(200) == [499_577, 499_578]
    print("done")
"""


FORKS = """
import faulthandler, os, threading, time
import functrace as ft, functrace.numpy as jnp

faulthandler.dump_traceback_later(200, exit=True)
x = jnp.eye(200) * 2
actions = [
    lambda: ft.jit(lambda x: (x.cumsum(0) @ x).max())(x) / 4,
    lambda: jnp.linalg.inv(x)[0, 0] * 2,
    lambda: (x @ x)[0, 0] / 4,
    lambda: jnp.fft.fft2(x)[0, 0].real / 400,
]

def first_use(action, started):
    started.set()
    assert all(action() == 1 for _ in range(20))

for action in actions:  # the other thread imports, compiles, or is inside a library
    started = threading.Event()
    (thread := threading.Thread(target=first_use, args=[action, started])).start()
    started.wait()
    time.sleep(0.005)
    for _ in range(3):
        if not (child := os.fork()):
            os._exit(int(action() != 1))
        assert os.waitpid(child, 0)[1] == 0
    thread.join()
print("done")
"""


DAEMONS = """
import atexit, itertools, queue, threading, time

@atexit.register  # so it runs after any handler of the libraries below
def last():
    assert ft.jit(lambda d: (d["x"] @ d["x"].T).cumsum(0).max())({"x": x[:9]}) == 4500
    asked.put(["done"])
    print(*answered.get(timeout=200))

asked, answered, sizes = queue.Queue(), queue.Queue(), itertools.count(1)

import functrace as ft, functrace.numpy as jnp

class Slow:
    def tree_flatten(self):
        time.sleep(0.001)
        return [1.0], None

    tree_unflatten = classmethod(lambda cls, data, children: cls())

tree = [{"node": ft.tree_util.register_pytree_node_class(Slow)()}] * 20
total, x = ft.jit(lambda x: jnp.tanh(x).sum()), jnp.ones((999, 500))
actions = [
    lambda: ft.tree.map(abs, tree),
    lambda: ft.make_jaxpr(lambda tree: tree)(tree),
    lambda: total(x),
    lambda: total(x[: next(sizes)]),
    lambda: jnp.fft.fft(x),
    lambda: x @ x.T,
    lambda: answered.put(ft.tree.leaves(asked.get())),
]

def repeat(action):
    while True:
        action()

total(x), jnp.fft.fft(x)
for action in actions:
    threading.Thread(target=repeat, args=[action], daemon=True).start()
"""


@posix
@pytest.mark.parametrize("source", [CHILDREN, FORKS, DAEMONS], ids=["children", "forks", "daemons"])
def test_children_work_and_the_interpreter_exits_cleanly(tmp_path, source):
    (script := tmp_path / "script.py").write_text(source)
    path = os.pathsep.join([str(Path(ft.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    settings = {"FUNCTRACE_DEVICE": "cpu", "FUNCTRACE_NUM_THREADS": "2", "PYTHONPATH": path}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


def _repeated(step):
    return lambda x, count: lax.fori_loop(0, count, lambda _, x: step(x), x)


# Each would take a minute or more. The same code returns at once for a count of 1.
ENDLESS = {
    "in one kernel": (_repeated(jnp.sin), ()),
    "step by step": (_repeated(lambda x: jnp.sin(x @ x)), (40, 40)),
    "in many steps": (_repeated(lambda x: functools.reduce(jnp.dot, [jnp.sin(x)] * 40)), (9, 9)),
    "with a library call": (_repeated(jnp.fft.fftn), (64,)),
    "in many lanes": (lambda x, n: ft.vmap(_repeated(jnp.sin))(x, n - (x > 9)), (4096,)),
}


def _seconds_to_stop(function):
    """The processor time from a signal to its exception. Unlike the clock's, load leaves it be."""
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        start = time.thread_time()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            function()
        return time.thread_time() - start
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@posix
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_loop_within_a_second(cpu_code, name, rotation):
    if (cpu_code, name) == ("numba", "in many steps") and not rotation.takes(name, 8):
        pytest.skip("Numba is slow to compile this, and it is not in this seed's sample")
    function, shape = ENDLESS[name]
    function, x = ft.jit(function), jnp.ones(shape, "complex64" if "library" in name else "float32")
    before = function(x, 1)
    assert _seconds_to_stop(lambda: function(x, 2**31 - 1)) < 1
    np.testing.assert_array_equal(function(x, 1), before)


@posix
def test_a_signal_that_waits_as_a_callback_begins_raises_its_own_exception(cpu_code):
    def expire(*_):
        raise TimeoutError

    def step(_, x):  # nearly all of the time passes where nothing polls
        return ft.pure_callback(np.negative, x, jnp.sin(x @ x))

    function, x = ft.jit(lambda x, n: lax.fori_loop(0, n, step, x)), jnp.ones((300, 300))
    function(x, 1)
    previous = signal.signal(signal.SIGVTALRM, expire)
    try:
        for _ in range(8):
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
                function(x, 5000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@posix
def test_ctrl_c_drops_the_lanes_that_have_not_begun():
    def count(x):
        return ft.lax.while_loop(lambda x: x > 0, lambda x: x + 1, x)

    endless, x = ft.jit(ft.vmap(count)), jnp.ones(50_000, device=ft.devices("cpu")[0])
    with ft.config.override("num_threads", 2):
        endless(-x)
        assert _seconds_to_stop(lambda: endless(x)) < 0.45


@posix
def test_ctrl_c_stops_one_long_kernel_within_a_second(cpu_code):
    x = jnp.arange(200_000.0)
    pairs = ft.jit(lambda x: jnp.sin(x[:, None] - x).max(1)).lower(x).compile()
    assert _seconds_to_stop(lambda: pairs(x)) < 1


def _growth(action, count):
    """The bytes by which resident memory grows over `count` actions, once caches have filled."""
    statistics = Path("/proc/self/statm")
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    sizes = []
    for batch in min(count, 1000), count:
        for number in range(batch):
            action(number)
        gc.collect()
        sizes.append(int(statistics.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return sizes[1] - sizes[0]


def test_many_calls_leave_memory_flat(request):
    function, x = ft.jit(lambda x, y: (x + y, (x @ x).sum())), jnp.ones((8, 8))
    count = 1_000_000 if request.config.getoption("thorough") else 50_000
    assert _growth(lambda number: function(x, number), count) < 1 << 20


@pytest.mark.filterwarnings("ignore::functrace.errors.RecompilationWarning")
def test_discarded_functions_leave_memory_flat(request):
    x, count = jnp.ones(8), 10_000 if request.config.getoption("thorough") else 300
    assert _growth(lambda number: ft.jit(lambda x: x + number % 20)(x), count) < 2 << 20


@pytest.mark.parametrize("length", [2**20, 2**40])
def test_an_impossible_allocation_raises_at_once(length):
    square = lambda x: jnp.ones((length, length)) + x
    for function in square, ft.jit(square):
        with pytest.raises(MemoryError, match="allocate"):
            function(1.0)
    assert ft.jit(lambda x: x + 1)(1) == 2


def test_a_long_program_needs_no_deep_recursion():
    def chain(x):
        for _ in range(sys.getrecursionlimit() // 2):
            x = -x[::-1] + 1
        return x.sum()

    value, gradient = ft.jit(ft.vmap(ft.value_and_grad(chain)))(jnp.ones((2, 3)))
    assert value.tolist() == [3, 3] and (gradient == 1).all()

"""The ways to make `import jax` give functrace."""

import os
import sys

import pytest

import functrace as ft
from tests.support.processes import posix, run_python

JAX_SCRIPT = """
import sys
import jax, jax.numpy as jnp, optax
from jax.scipy.special import logsumexp
from neighbour import TARGET

optimizer, params = optax.adamw(0.1), {"w": jnp.zeros(2)}
state = optimizer.init(params)

@jax.jit
def step(params, state):
    grads = jax.grad(lambda p: optax.l2_loss(p["w"], jnp.full(2, TARGET)).sum())(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state

for _ in range(int(sys.argv[1])):
    params, state = step(params, state)
print(__name__, jax.__name__, "jaxlib" in sys.modules, f"{params['w'][0]:.2f}")
import jax.experimental.topologies
"""


def test_a_jax_script_trains_with_optax(tmp_path):
    pytest.importorskip("optax")
    (tmp_path / "train.py").write_text(JAX_SCRIPT)
    (tmp_path / "neighbour.py").write_text("TARGET = 1.5")
    result = run_python("-m", "functrace", tmp_path / "train.py", 200)
    assert result.stdout == "__main__ functrace False 1.50\n", result.stderr
    assert "has no counterpart of jax.experimental" in result.stderr and result.returncode == 1
    assert "runpy" not in result.stderr


def test_a_jax_script_may_set_jaxs_variables(tmp_path):
    setting = "import os\nos.environ['JAX_ENABLE_X64'] = '1'\n"
    (tmp_path / "wide.py").write_text(setting + "import jax\nprint(jax.numpy.ones(1).dtype)")
    assert run_python("-m", "functrace", tmp_path / "wide.py").stdout == "float64\n"


PARENT_SCRIPT = """
import concurrent.futures, multiprocessing, subprocess, sys
import jax.numpy as jnp

def which():
    return jnp.__name__, str(jnp.ones(1).dtype)

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["jax"])
    for method in "spawn", "spawn" if sys.platform == "win32" else "forkserver":
        context = multiprocessing.get_context(method)
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            print(*pool.submit(which).result(), flush=True)
    subprocess.run([sys.executable, "-c", "import jax; print(jax.__name__)"])
"""


def test_the_children_of_a_jax_script_get_functrace_too(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    (tmp_path / "parent.py").write_text(PARENT_SCRIPT)
    result = run_python("-m", "functrace", tmp_path / "parent.py")
    assert result.stdout == "functrace.numpy float64\n" * 2 + "functrace\n", result.stderr


COMMAND = """
import importlib.util, pickle, sys
import jax

class Mine: ...

assert type(pickle.loads(pickle.dumps(Mine()))) is Mine
assert importlib.util.find_spec("jax.experimental.topologies") is None
assert importlib.util.find_spec("jax.extend.core") is not None
print(__name__, jax.__name__, jax.__version__, jax.version.__version_info__, sys.argv)
"""


@pytest.mark.parametrize("how", ["-c", "-"])
def test_a_command_or_standard_input_runs_as_python_would_run_it(how):
    command = [COMMAND] * (how == "-c")
    result = run_python("-m", "functrace", how, *command, "-x", input=COMMAND)
    assert result.stdout == f"__main__ functrace 0.10.2 (0, 10, 2) {[how, '-x']}\n", result.stderr


@posix
def test_a_terminal_gets_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the history
    ours, theirs = os.openpty()
    os.write(ours, b"import jax\n1 / 0\njax.__name__.upper()\nexit()\n")
    result = run_python("-m", "functrace", stdin=theirs, timeout=60)
    os.close(ours), os.close(theirs)
    assert "'FUNCTRACE'" in result.stdout and "ZeroDivisionError" in result.stderr


def test_install_serves_children_and_may_be_repeated():
    script = """
import os, subprocess, sys, functrace
functrace.install()
import jax
state = lambda: (list(sys.meta_path), list(sys.path), os.environ["PYTHONPATH"])
before = state()
functrace.load_ipython_extension(None)
assert jax is functrace and state() == before
child = "import jax.numpy, functrace; functrace.install(); print(jax.numpy.__name__)"
subprocess.run([sys.executable, "-c", child])
"""
    result = run_python("-c", script)
    assert result.stdout == "functrace.numpy\n", result.stderr


@pytest.mark.parametrize("way", ["install", "pytest_addoption"])
def test_standing_in_too_late_raises(way):
    pytest.importorskip("jax")
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match="already imported"):
        getattr(ft, way)()
    assert sys.meta_path == finders


def test_as_a_pytest_plugin_it_comes_before_conftest(tmp_path):
    (tmp_path / "conftest.py").write_text("import jax")
    (tmp_path / "test_it.py").write_text(
        "import jax\ndef test():\n    assert jax.__name__ == 'functrace'\n"
        "    assert jax.jit(jax.grad(lambda x: x * x))(3.0) == 6"
    )
    result = run_python("-m", "pytest", "-p", "functrace", cwd=tmp_path)
    assert "1 passed" in result.stdout and "stands in for JAX" in result.stdout, result.stdout

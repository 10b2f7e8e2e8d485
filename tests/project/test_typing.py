"""An editor finds the mistakes in a user's script, and none in a correct one."""

import inspect
import json
import pkgutil
import sys

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core import array_interface
from functrace.core.array import ConcreteArray
from tests.support.processes import run_python

CORRECT = """
from functools import partial
from typing import assert_type

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import Array

x, w = jnp.ones((2, 3)), ft.random.normal(ft.random.key(0), (3,))


def loss(w: Array, x: Array, scale: float = 1.0) -> Array:
    return scale * jnp.mean((x @ w) ** 2)


@partial(ft.jit, static_argnames="n")
def head(x: Array, n: int) -> Array:
    return x[:n]


class Model:
    @ft.jit(static_argnums=0)
    def apply(self, x: Array) -> Array:
        return -x


assert_type(x @ w, Array)
assert_type(1 - x.T / 2, Array)
assert_type(x.sum(axis=0, keepdims=True).reshape(3, 1).astype(jnp.int32), Array)
assert_type(x.at[0].set(1, mode="drop"), Array)
assert_type(jnp.where(x > 0, x, 0), Array)
assert_type(jnp.where(x > 0), tuple[Array, ...])
assert_type(jnp.maximum(jnp.sum(x), jnp.linspace(0, jnp.pi, 3)), Array)
assert_type(ft.nn.softmax(x).block_until_ready(), Array)
assert_type(ft.scipy.special.logsumexp(ft.scipy.stats.norm.logpdf(x)), Array)
assert_type(ft.jit(loss)(w, np.ones((2, 3)), scale=2), Array)
assert_type(ft.vmap(loss, (None, 0))(w, x), Array)
assert_type(ft.value_and_grad(loss)(w, x)[0], Array)
assert_type(head(x, n=1), Array)
ft.jit(ft.vmap(ft.grad(loss), (None, 0)))(w, x)
ft.grad(lambda x: head(x[None], 1)[0])(2.0)
ft.jit(loss).lower(w, x)
Model().apply(x)
"""
SUBMODULES = {module.name for module in pkgutil.iter_modules(ft.__path__[:1])}
SUBMODULES -= {"kernels", "primitives", "transforms"}  # internal
CORRECT += "".join(f"print(ft.{name})\n" for name in sorted(SUBMODULES) if name[0] != "_")
MISTAKES = [
    "x.reshap(3)",
    "x.sum(axes=0)",
    "(x @ w).shap",
    "x.at[0].sett(1)",
    "x.at[0].set(1, mod='drop')",
    "jnp.sum(x, axes=0)",
    "jnp.summ(x)",
    "jnp.exp(x, x)",
    "jnp.where(x > 0, x)",
    "ft.gradd(loss)",
    "ft.nn.softmaxx(x)",
    "ft.nn.softmax(x, dim=0)",
    "ft.scipy.specials",
    "ft.random.gumbel((3,), size=3)",
    "ft.jit(loss, static_argnum=0)",
    "ft.jit(loss)(w)",
    "ft.grad(loss)(w, x, scales=2)",
    "ft.vmap(loss)(w, x).summ()",
    "head(x, m=1)",
]


def test_pyright_reports_each_mistake_and_nothing_else(tmp_path, monkeypatch):
    pytest.importorskip("pyright")
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it looks for a newer version
    (tmp_path / "script.py").write_text(CORRECT + "\n".join(MISTAKES))
    result = run_python(
        "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, ".", cwd=tmp_path
    )
    flagged = set()
    for found in json.loads(result.stdout)["generalDiagnostics"]:
        line = found["range"]["start"]["line"] - CORRECT.count("\n")
        if found["severity"] == "error":
            assert line >= 0, found["message"]
            flagged.add(MISTAKES[line])
    assert flagged == set(MISTAKES)


def test_the_correct_script_runs():
    exec(CORRECT, {})


def parameters(method):
    found = list(inspect.signature(method).parameters.values())[1:]
    return [(p.name, p.kind, p.default) for p in found if p.name != "out_sharding"]


def test_the_declared_methods_are_the_real_ones():
    declared = vars(array_interface.ArrayInterface)
    public = lambda names: {name for name in names if not name.startswith("_")}
    assert public([*declared, *declared["__annotations__"]]) <= set(dir(ConcreteArray))
    for name, member in vars(ft.Array).items():
        if name in public(declared):
            assert parameters(declared[name]) == parameters(member), name
        elif name[0] != "_" and inspect.isfunction(member):
            assert member.__module__ == ft.Array.__module__, f"{name} is not declared"


def test_the_declared_updates_are_the_real_ones():
    real, declared = type(jnp.ones(1).at[0]), array_interface.IndexedArray
    for name in declared.__annotations__:
        assert parameters(getattr(real, name)) == parameters(array_interface.Update.__call__)
    for name in "get", "apply":
        assert parameters(getattr(real, name)) == parameters(getattr(declared, name))


def test_help_on_a_method_shows_its_function():
    method = jnp.ones(2).sum
    assert list(inspect.signature(method).parameters)[:2] == ["axis", "dtype"]
    assert method.__doc__ == jnp.sum.__doc__

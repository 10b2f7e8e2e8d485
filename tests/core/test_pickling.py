"""Transformed functions travel to other processes."""

import copy
import pathlib
import pickle
import sys

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from tests.support.processes import run_python


def cube(x):
    return x**3


@ft.custom_jvp
def steep(x):
    return x


steep.defjvp(lambda primals, tangents: (steep(*primals), 5 * tangents[0]))


class Model:
    @ft.jit
    @ft.grad
    def slope(x):
        return x * x


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_plain_pickle_takes_what_can_be_imported(protocol):
    again = lambda f: pickle.loads(pickle.dumps(f, protocol))
    for named in steep, Model.slope, ft.nn.relu, jnp.logaddexp:
        assert again(named) is named and copy.deepcopy(named) is named
    cases = [
        (ft.grad(ft.checkpoint(cube)), 12),
        (ft.jit(ft.hessian(cube)), 12),
        (ft.value_and_grad(steep), (2, 5)),
        (ft.jacfwd(cube), 12),
    ]
    for function, expected in cases:
        assert again(function)(2.0) == expected
    assert again(ft.vmap(cube, out_axes=1))(jnp.ones((2, 3))).shape == (3, 2)


SENDER = """
import cloudpickle, pickle, sys
import functrace as ft, functrace.numpy as jnp
from functrace import optim

@ft.jit(static_argnums=1)
def power(x, n):
    return x * power(x, n - 1) if n else 1.0

@ft.custom_jvp
def steep(x):
    return x

steep.defjvp(lambda primals, tangents: (steep(*primals), 5 * tangents[0]))

@ft.custom_vjp
@ft.named_scope("label")
def flipped(x):
    return x

flipped.defvjp(lambda x: (flipped(x), None), lambda _, t: (-t,))

@ft.vmap
@ft.grad
@ft.checkpoint(policy=ft.checkpoint_policies.dots_saveable)
def slopes(x):
    return power(x, 3) + steep(x) + flipped(x)

def descended(x, optimizer=optim.chain(optim.clip(1), optim.adamw(0.5, weight_decay=0))):
    return x + optimizer.update(x, optimizer.init(x), x)[0]

double = ft.jit(lambda x: 2 * x)
(_, pull_back), triple = ft.vjp(double, jnp.ones(1)), ft.extend.core.Primitive("triple")
pull_back(jnp.ones(1))
triple.def_impl(lambda x: 3 * x), triple.def_abstract_eval(lambda x: x)
triple.def_jvp(lambda primals, tangents: (triple.bind(*primals), 3 * tangents[0]))
assert pickle.loads(pickle.dumps(power)) is power
functions = [slopes, descended, jnp.vectorize(double), pull_back]
functions.append(ft.grad(lambda x: triple.bind(x).sum()))
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump(functions, file)
"""


def test_cloudpickle_takes_the_functions_of_a_script(tmp_path):
    pytest.importorskip("cloudpickle")
    result = run_python("-c", SENDER, path := tmp_path / "functions")
    assert result.returncode == 0, result.stderr
    found = [np.ravel(f(jnp.full(1, 2.0))) for f in pickle.loads(path.read_bytes())]
    np.testing.assert_allclose(found, [[16], [1.5], [4], [4], [3]], rtol=1e-4)


def test_what_the_first_release_pickled_opens():
    saved = pickle.loads(
        (pathlib.Path(__file__).parents[1] / "data/objects_0.1.0.pickle").read_bytes()
    )
    assert all(f is getattr(ft, name) for name, f in saved["functions"].items())
    assert (saved["cg"], saved["flatten"]) == (ft.scipy.sparse.linalg.cg, ft.tree.flatten)
    assert saved["jitted"](3) == 9
    # A square, with the rule of an exponential.
    assert ft.jit(saved["steep"])(2.0) == 4 and ft.grad(saved["steep"])(0.0) == 1
    updates, state = ft.optim.adam(0.1).update({"w": jnp.ones(2)}, saved["state"])
    assert state[0].count == 2 and jnp.allclose(updates["w"], -0.1, rtol=1e-4)
    assert ft.random.bits(saved["key"]) == ft.random.bits(ft.random.key(3))
    assert type(saved["slogdet"]) is type(jnp.linalg.slogdet(jnp.eye(2)))


def test_the_modules_that_only_pickles_name_cannot_be_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "functrace.transforms.vmap", raising=False)
    with pytest.raises(ModuleNotFoundError):
        import functrace.transforms.vmap  # noqa: F401

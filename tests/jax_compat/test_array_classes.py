"""Libraries that tell JAX's arrays by the module of their class."""

import io
import pickle
import re

import pytest

import functrace.numpy as jnp
from functrace import Array, config
from functrace._jax_compat.stand_in import counterpart
from functrace.experimental import sparse


def test_classes_name_jax_modules_but_pickles_do_not(monkeypatch):
    for kind in Array, sparse.BCOO, sparse.BCSR, sparse.JAXSparse:
        monkeypatch.setattr(kind, "__module__", kind.__module__)  # to be put back afterwards
    monkeypatch.setattr(type(config), "update_from_environment", lambda *_: None)
    for name in "jax", "jax.experimental.sparse":
        counterpart(name)
    dense, x = jnp.eye(2), sparse.eye(2)
    assert "jax" in [kind.__module__ for kind in type(dense).__mro__]
    assert type(x).__module__ == "jax.experimental.sparse"
    saved = pickle.dumps((dense, x))
    assert b"jax" not in saved
    assert pickle.loads(saved)[1].todense().tolist() == dense.tolist()


def test_arrays_that_jax_pickled_open():
    jax = pytest.importorskip("jax")

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return super().find_class(re.sub(r"^jax\b", "functrace", module), name)

    theirs = [jax.numpy.arange(6).reshape(2, 3), jax.numpy.asarray(1.5)]
    theirs += [jax.numpy.ones(2, "bfloat16"), jax.random.PRNGKey(7)]
    for ours, x in zip(Unpickler(io.BytesIO(pickle.dumps(theirs))).load(), theirs, strict=True):
        assert isinstance(ours, Array) and (ours.dtype, ours.weak_type) == (x.dtype, x.weak_type)
        assert (ours + ours).tolist() == (x + x).tolist()

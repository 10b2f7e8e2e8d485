"""Libraries that tell JAX's arrays by the module of their class."""

import pickle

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

"""JAX programs over its libraries, each checked against a closed form or NumPy.

usage: python -m functrace library_programs.py NAME
"""

import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose


def flax():
    """A scanned linen layer, an NNX step, and an Orbax checkpoint."""
    import optax
    import orbax.checkpoint as ocp
    from flax import linen, nnx

    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)

    class Cell(linen.Module):
        @linen.compact
        def __call__(self, state, x):
            return state + linen.Dense(2, use_bias=False)(x), None

    summing = linen.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
    variables = summing.init(jax.random.key(0), jnp.zeros(2), x)
    slope = jax.grad(lambda v: summing.apply(v, jnp.zeros(2), x)[0].sum())(variables)
    assert_allclose(slope["params"]["Dense_0"]["kernel"].T, [x.sum(0)] * 2, rtol=1e-5)

    model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer, w = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), np.array(model.kernel[...])

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum() / 2)(model))

    step(model, optimizer)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/model", state := nnx.state(model))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(f"{folder}/model", jax.tree.map(jnp.zeros_like, state))
    assert_allclose(restored["kernel"][...], w - 0.1 * x.T @ x @ w, rtol=1e-5, atol=1e-6)


def diffrax():
    """Gradients through a checkpointed loop and a linear solve, and a run-time error."""
    import diffrax
    import equinox
    import lineax

    def final(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.01, 2.0, rate).ys[0]

    assert_allclose(jax.grad(final)(0.5), -2 * np.exp(-0.5), rtol=1e-4)

    a, b = np.float32([[3, 1], [-1, 2]]), np.float32([1, 4])
    solve = lambda a: lineax.linear_solve(lineax.MatrixLinearOperator(a), b).value.sum()
    expected = -np.outer(np.linalg.solve(a.T, np.ones(2)), np.linalg.solve(a, b))
    assert_allclose(jax.grad(solve)(a), expected, rtol=1e-4)

    checked = equinox.filter_jit(lambda x: equinox.error_if(x, x < 0, "below zero"))
    assert checked(jnp.array(1.0)) == 1
    with np.testing.assert_raises_regex(equinox.EquinoxRuntimeError, "below zero"):
        checked(jnp.array(-1.0))


def numpyro():
    """NUTS on a conjugate model, and the dependencies that NumPyro reads from a jaxpr."""
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.inspect import get_dependencies

    data = np.float32([1, 2, 3])

    def model():
        numpyro.sample("data", Normal(numpyro.sample("mean", Normal(0, 1)), 1), obs=data)

    assert set(get_dependencies(model)["prior_dependencies"]["data"]) == {"data", "mean"}
    chain = MCMC(NUTS(model), num_warmup=200, num_samples=4000, progress_bar=False)
    chain.run(jax.random.key(0))
    draws = chain.get_samples()["mean"]
    assert_allclose([draws.mean(), draws.std()], [1.5, 0.5], atol=0.05)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(jax.__name__)

"""The strict modes of promotion judge the caller's operands, never the library's own."""

import contextlib
import operator

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import nn, optim, random
from functrace.scipy import special, stats

ROWS = np.linspace(0.1, 0.9, 12, dtype=np.float32).reshape(4, 3)
ROW, WHOLE = ROWS[0], np.arange(3, dtype=np.int32)


@contextlib.contextmanager
def strictly():
    with ft.numpy_dtype_promotion("strict"), ft.numpy_rank_promotion("raise"):
        yield


def adam_step(x):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))
    return optimizer.update(x, optimizer.init(x), x)[0]


ACCEPTED = {
    "density": lambda x: stats.gamma.logpdf(x, x + 20),
    "vectors": lambda x: stats.multivariate_normal.logpdf(x, x[0], jnp.eye(3)),
    "counts": lambda x: stats.multinomial.logpmf(WHOLE, 3, x[0]),
    "orders": lambda x: special.polygamma(WHOLE, x[0]),
    "mask": lambda x: special.logsumexp(x, 1, where=x > 0.15, return_sign=True)[0],
    "product": lambda x: x @ x[0] + jnp.dot(x, x[0]),
    "quantile": lambda x: jnp.quantile(x, x[0], axis=0),
    "half": lambda x: nn.logmeanexp(x.astype(jnp.float16)).astype(jnp.float32),
    "random": lambda x: random.truncated_normal(random.key(0), -x, x),
    "optimizer": adam_step,
    "wider_state": lambda x: adam_step(x.astype(jnp.bfloat16)).astype(jnp.float32),
    "flag": lambda x: abs(jnp.roots(ROW, strip_zeros=False)).sum() * x,
    "constructor": lambda x: stats.gaussian_kde(x.T[:1], weights=x[:, 0])(x[0]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_library_promotes_its_own_values_freely(name):
    both = ft.value_and_grad(lambda x: ACCEPTED[name](x).sum())
    with strictly():
        found = both(ROWS)
    for x, y in zip(found, both(ROWS)):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    "function",
    [operator.mul, ft.jit(operator.add), jnp.maximum, jnp.clip, special.xlogy, stats.gamma.logpdf],
)
def test_the_callers_mixtures_are_refused(function):
    with strictly():
        for _ in range(3):  # a repeated call takes another path
            with pytest.raises(ValueError, match="strict"):
                function(jnp.asarray(ROW), WHOLE)
            with pytest.raises(ValueError, match="rank"):
                function(jnp.asarray(ROWS), ROW)


def test_scalars_types_and_callbacks_are_the_callers_too():
    for mix in (
        lambda: jnp.asarray(WHOLE) * 0.5,
        lambda: jnp.promote_types(jnp.float32, "int32"),
        lambda: jnp.stack([ROW, WHOLE]),
        lambda: jnp.apply_along_axis(lambda row: row + WHOLE, 1, ROWS),
    ):
        with strictly(), pytest.raises(ValueError, match="strict"):
            mix()

"""Density estimation with a Gaussian kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import random, tree_util
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import ShapeError, located
from functrace.numpy._arguments import require_choice
from functrace.primitives.operators import promote
from functrace.scipy import linalg, special

__all__ = ["gaussian_kde"]

_FIELDS = ("neff", "dataset", "weights", "covariance", "inv_cov")


def _log_kernels(points: Array, centres: Array, covariance: Array) -> Array:
    """The normal log density of each column of `points` about each column of `centres`."""
    root = jnp.linalg.cholesky(covariance)
    origin = centres[:, :1]  # whitening rounds, so first remove any common offset
    x, y = (linalg.solve_triangular(root, z - origin, lower=True) for z in (points, centres))
    distances = ((x[:, :, None] - y[:, None, :]) ** 2).sum(0)
    return -0.5 * (distances + len(root) * math.log(2 * math.pi)) - jnp.log(root.diagonal()).sum()


@tree_util.register_pytree_node_class
class gaussian_kde:
    """A density with a Gaussian at each of the n columns of a (d, n) `dataset`.

    `bw_method` scales the data's deviation: "scott", "silverman", a number, or a function of self.
    """

    def __init__(
        self,
        dataset: ArrayLike,
        bw_method: str | ArrayLike | Callable[..., ArrayLike] | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        data = jnp.atleast_2d(jnp.asarray(dataset))
        self.dataset, shares = promote(
            data,
            jnp.ones(data.shape[1], bool) if weights is None else weights,
            to=dtypes.to_inexact,
        )
        if data.ndim != 2 or self.n < 2 or shares.shape != (self.n,):
            problem = f"gaussian_kde got a `dataset` of {data.type} and `weights` of {shares.type}."
            raise ShapeError(located(problem, "Their shapes must be (d, n) and (n,), with n > 1."))
        if self.dataset.dtype in dtypes.COMPLEX:
            raise NotImplementedError(located("gaussian_kde does not support complex data."))
        self.weights = shares / shares.sum()
        self.neff = 1 / (self.weights**2).sum()
        centred = self.dataset - (self.dataset @ self.weights)[:, None]
        spread = (centred * self.weights) @ centred.T / (1 - 1 / self.neff)
        self.covariance = spread * self._bandwidth(bw_method) ** 2
        self.inv_cov = jnp.linalg.inv(self.covariance)

    def _bandwidth(self, method: Any) -> Any:
        if method is not None and not isinstance(method, str):
            return method(self) if callable(method) else method
        require_choice(method, "bw_method", None, "scott", "silverman")
        count = self.neff * (self.d + 2) / 4 if method == "silverman" else self.neff
        return count ** (-1 / (self.d + 4))

    def tree_flatten(self) -> tuple[list[Array], None]:
        return [getattr(self, name) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Array]) -> "gaussian_kde":
        self = cls.__new__(cls)
        vars(self).update(zip(_FIELDS, children))
        return self

    @property
    def d(self) -> int:
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        return self.dataset.shape[1]

    def _columns(self, points: ArrayLike) -> Array:
        x = jnp.atleast_2d(jnp.asarray(points))
        x = x.T if x.shape == (1, self.d) else x
        if x.ndim != 2 or len(x) != self.d:
            raise ShapeError(located(f"The points must have shape ({self.d}, m), not {x.shape}."))
        return x

    def logpdf(self, x: ArrayLike) -> Array:
        """The logarithm of the density at each column of `x`."""
        kernels = _log_kernels(self._columns(x), self.dataset, self.covariance)
        return special.logsumexp(kernels, 1, self.weights)

    def evaluate(self, points: ArrayLike) -> Array:
        """The density at each column of `points`."""
        return jnp.exp(self.logpdf(points))

    pdf = __call__ = evaluate

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Array:
        """The integral of the density times a normal density."""
        centre, spread = jnp.asarray(mean), jnp.atleast_2d(jnp.asarray(cov))
        if centre.size != self.d or spread.shape != self.covariance.shape:
            problem = f"`mean` is {centre.type} and `cov` is {spread.type}."
            raise ShapeError(located(problem, f"The data have {self.d} dimensions."))
        kernels = _log_kernels(centre.reshape(-1, 1), self.dataset, self.covariance + spread)
        return jnp.exp(kernels[0]) @ self.weights

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """The integral of the product of two estimates."""
        covariance = self.covariance + other.covariance
        kernels = _log_kernels(self._columns(other.dataset), self.dataset, covariance)
        return other.weights @ jnp.exp(kernels) @ self.weights

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Array:
        """The probability of an interval, for data of one dimension."""
        if self.d != 1:
            raise ValueError(located(f"integrate_box_1d needs 1 dimension, not {self.d}."))
        below = lambda x: special.ndtr((x - self.dataset[0]) / jnp.sqrt(self.covariance[0, 0]))
        return (below(high) - below(low)) @ self.weights

    def resample(self, key: ArrayLike, shape: Sequence[int] = ()) -> Array:
        """Draws from the density, of shape (d, *shape)."""
        for_centres, for_noise = random.split(key)
        centres = random.choice(for_centres, self.dataset, shape, p=self.weights, axis=1)
        zero = jnp.zeros(self.d, self.dataset.dtype)
        noise = random.multivariate_normal(for_noise, zero, self.covariance, shape)
        return centres + jnp.moveaxis(noise, -1, 0)

"""The curvature that a solve by L-BFGS met, as a linear operator."""

from typing import Any

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.optim._curvature import RecentPairs
from functrace.transforms.batching.api import vmap
from functrace.transforms.jit.api import jit
from functrace.tree_util import register_pytree_node_class

__all__ = ["InverseHessian"]


@jit
def _product(pairs: RecentPairs, operand: Array) -> Array:
    if pairs.scale.ndim:
        return vmap(_product, (0, None))(pairs, operand)
    times = lambda vector: pairs.times(vector, jnp.where(pairs.scale > 0, pairs.scale, 1))
    return times(operand) if operand.ndim == 1 else vmap(times, 1, 1)(operand)


@register_pytree_node_class
class InverseHessian:
    """L-BFGS's estimate of the inverse Hessian, from its last steps, with no n × n matrix stored.

    Its rows are the n elements of the parameters, in the order of `flatten_util.ravel_pytree`. One
    from a mapped solve gives results with the mapped axes first.
    """

    def __init__(self, pairs: RecentPairs) -> None:
        self.pairs = pairs

    def tree_flatten(self) -> tuple[tuple[RecentPairs], None]:
        return (self.pairs,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "InverseHessian":
        return cls(*children)

    @property
    def shape(self) -> tuple[int, int]:
        """(n, n)."""
        return self.pairs.steps.shape[-1], self.pairs.steps.shape[-1]

    @property
    def dtype(self) -> Any:
        """The floating-point type of the solve."""
        return self.pairs.steps.dtype

    def dot(self, operand: Any) -> Array:
        """The product with a vector of n elements, or a matrix of n rows. It is also `@`."""
        operand = jnp.asarray(operand, self.dtype)
        if operand.ndim not in (1, 2) or len(operand) != self.shape[0]:
            problem = f"An inverse Hessian of shape {self.shape} cannot multiply {operand.type}."
            raise ShapeError(located(problem))
        return _product(self.pairs, operand)

    matvec = __matmul__ = dot

    def todense(self) -> Array:
        """The n × n matrix."""
        return self.dot(jnp.eye(self.shape[0], dtype=self.dtype))

    def __repr__(self) -> str:
        return f"InverseHessian(shape={self.shape})"

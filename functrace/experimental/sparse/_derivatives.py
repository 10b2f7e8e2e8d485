"""Derivatives with respect to the stored values of sparse arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from functrace import tree_util
from functrace.experimental.sparse._arrays import JAXSparse
from functrace.primitives.movement import broadcast_to
from functrace.transforms.autodiff import api, jacobians

__all__ = ["grad", "jacfwd", "jacobian", "jacrev", "value_and_grad"]


def _map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    return tree_util.tree_map(function, *trees, is_leaf=lambda x: isinstance(x, JAXSparse))


def _values(x: Any) -> Any:
    return x.data if isinstance(x, JAXSparse) else x


def _with_values(x: Any, values: Any) -> Any:
    """`values` at the positions of `x`. A Jacobian's leading axes become batch axes."""
    if not isinstance(x, JAXSparse):
        return values
    (data, *positions), static = x.tree_flatten()
    leading = values.shape[: values.ndim - data.ndim]
    positions = [broadcast_to(y, leading + y.shape) for y in positions]
    return x.tree_unflatten(static, [values, *positions])


def _for_sparse_arguments(transform: Any, name: str, with_value: bool = False) -> Any:
    def apply(
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]

        @functools.wraps(fun)
        def derivative(*args: Any, **kwargs: Any) -> Any:
            chosen = tuple(args[number] for number in numbers)
            chosen = chosen if isinstance(argnums, Sequence) else chosen[0]

            def of_values(values: Any) -> Any:
                rebuilt, arguments = _map_arrays(_with_values, chosen, values), list(args)
                for number, x in zip(
                    numbers, rebuilt if isinstance(argnums, Sequence) else [rebuilt]
                ):
                    arguments[number] = x
                return fun(*arguments, **kwargs)

            values = _map_arrays(_values, chosen)
            found = transform(of_values, has_aux=has_aux, **options)(values)
            structure = tree_util.tree_structure(values)

            def restored(slopes: Any) -> Any:  # a Jacobian has one such tree for each result
                return tree_util.tree_map(
                    lambda one: _map_arrays(_with_values, chosen, one),
                    slopes,
                    is_leaf=lambda node: tree_util.tree_structure(node) == structure,
                )

            if with_value:
                return found[0], restored(found[1])
            return (restored(found[0]), found[1]) if has_aux else restored(found)

        return derivative

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"""`functrace.{name}` for arguments that may be sparse.

    The derivative for a sparse array is a sparse array with the same positions.
    """
    return apply


grad = _for_sparse_arguments(api.grad, "grad")
value_and_grad = _for_sparse_arguments(api.value_and_grad, "value_and_grad", with_value=True)
jacfwd = _for_sparse_arguments(jacobians.jacfwd, "jacfwd")
jacobian = jacrev = _for_sparse_arguments(jacobians.jacrev, "jacrev")

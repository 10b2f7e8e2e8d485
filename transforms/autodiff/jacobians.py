"""Whole Jacobians and Hessians: vmap of jvp or vjp over the standard basis."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.float0 import is_float0
from functrace.core.types import ArrayType
from functrace.primitives.movement import move_axis, positions, reshaped, split
from functrace.primitives.pointwise import converted
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.api import check_differentiable, choose_arguments, jvp, vjp
from functrace.transforms.batching.api import vmap
from functrace.transforms.signatures import LikeFunction, P
from functrace.transforms.staging import name_of
from functrace.transforms.wrappers import transform, transform_of


def _basis(types: Sequence[ArrayType]) -> list[Array]:
    """The rows of an identity matrix, each cut into arrays of these types."""
    total, starts = sum(t.size for t in types), itertools.accumulate(t.size for t in types)
    blocks = []
    for type, end in zip(types, starts):
        shape = (total, type.size)
        block = converted(
            positions(shape, 0) == positions(shape, 1) + (end - type.size), type.dtype
        )
        blocks.append(reshaped(block, (total, *type.shape)))
    return blocks


def _blocks(x: Array, axis: int, types: Sequence[ArrayType]) -> list[Array]:
    """Cut one axis of `x` back into the shapes of `types`."""
    pieces = split(x, axis=axis, sizes=tuple(t.size for t in types)) if len(types) > 1 else [x]
    return [
        reshaped(piece, (*x.shape[:axis], *type.shape, *x.shape[axis + 1 :]))
        for piece, type in zip(pieces, types)
    ]


def _require_kind(transform: str, what: str, types: Sequence[ArrayType], holomorphic: bool) -> None:
    wanted = dtypes.COMPLEX if holomorphic else dtypes.FLOATING
    if wrong := [type for type in types if type.dtype not in wanted]:
        kind = "complex" if holomorphic else "real floating"
        problem = f"{transform} needs {kind} {what}, but one is {wrong[0]}."
        raise TypeError(located(problem, "Set holomorphic=True just if all values are complex."))


@transform
def jacfwd(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> LikeFunction[P, Any]:
    """A function that returns the Jacobian of `fun`, one forward pass for each input element.

    The Jacobian has the axes of the result, then those of the argument. The passes run as one
    batch; with fewer outputs than inputs, `jacrev` is cheaper. The options are those of `grad`.

    >>> ft.jacfwd(lambda x: x * x[0])(jnp.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @transform_of(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, call = choose_arguments(fun, argnums, args, kwargs)
        check_differentiable("jacfwd", fun, chosen, holomorphic, allow_int=False)
        primals = tuple(chosen.values())
        leaves, in_tree = trees.flatten(primals)
        types = [leaf_type(leaf) for leaf in leaves]
        _require_kind("jacfwd", f"arguments to `{name_of(fun)}`", types, holomorphic)

        def column(*tangents: Array) -> tuple[Any, Any]:
            value, tangent, *aux = jvp(call, primals, tuple(in_tree.unflatten(tangents)), has_aux)
            if holomorphic:
                found = [x.type for x in trees.leaves(value)]
                _require_kind("jacfwd", f"results from `{name_of(fun)}`", found, holomorphic)
            # An integer has no tangent, so it stands in for its own.
            return trees.map_leaves(lambda x, t: x if is_float0(t) else t, value, tangent), aux

        size = sum(type.size for type in types)
        columns, aux = vmap(column, out_axes=(0, None), axis_size=size)(*_basis(types))

        def by_argument(x: Array) -> Any:
            blocks = in_tree.unflatten(
                _blocks(move_axis(x, 0, -1), x.ndim - 1, types)
                if x.dtype in dtypes.INEXACT
                else [np.zeros(x.shape[1:] + type.shape, dtypes.float0) for type in types]
            )
            return blocks[0] if isinstance(argnums, (int, np.integer)) else blocks

        result = trees.map_leaves(by_argument, columns)
        return (result, aux[0]) if has_aux else result

    return jacobian


@transform
def jacrev(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> LikeFunction[P, Any]:
    """A function that returns the Jacobian of `fun`, one backward pass for each output element.

    The Jacobian has the axes of the result, then those of the argument. The passes run as one
    batch; with fewer inputs than outputs, `jacfwd` is cheaper. The options are those of `grad`.

    >>> ft.jacrev(lambda x: x * x[0])(jnp.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @transform_of(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, call = choose_arguments(fun, argnums, args, kwargs)
        check_differentiable("jacrev", fun, chosen, holomorphic, allow_int)
        value, pull_back, *aux = vjp(call, *chosen.values(), has_aux=has_aux)
        leaves, out_tree = trees.flatten(value)
        types = [leaf.type for leaf in leaves]
        _require_kind("jacrev", f"results from `{name_of(fun)}`", types, holomorphic)
        primals = tuple(chosen.values())
        inputs, in_tree = trees.flatten(
            primals[0] if isinstance(argnums, (int, np.integer)) else primals
        )

        def row(*cotangents: Array) -> list[Array | None]:
            gradients = trees.leaves(pull_back(out_tree.unflatten(cotangents)))
            return [None if is_float0(gradient) else gradient for gradient in gradients]

        def by_result(rows: Array | None, primal: Any) -> list[Any]:
            if rows is None:
                return [np.zeros(t.shape + np.shape(primal), dtypes.float0) for t in types]
            return _blocks(rows, 0, types)

        rows = vmap(row, axis_size=sum(type.size for type in types))(*_basis(types))
        blocks = list(map(by_result, rows, inputs))
        nested = [in_tree.unflatten([each[i] for each in blocks]) for i in range(len(types))]
        result = out_tree.unflatten(nested)
        return (result, aux[0]) if has_aux else result

    return jacobian


def hessian(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> LikeFunction[P, Any]:
    """A function that returns the Hessian of `fun`, by forward mode over reverse mode.

    It has the axes of the result, then those of the argument twice. The options are those of
    `grad`. For its product with a vector, `jvp` of `grad` is much cheaper.

    >>> ft.hessian(lambda x: x[0] * x[0] * x[1])(jnp.array([2.0, 3.0])).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)

"""What the special functions share: double precision, and series."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace import lax
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.numpy._elementwise import inexact
from functrace.primitives.movement import zeros
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted


def in_double(function: Callable[..., Any], *, real: bool = True) -> Callable[..., Any]:
    """Compute in double precision, for formulas that cancel or exponentiate large numbers."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        operands = inexact(*bound.args)
        dtype = operands[0].dtype
        if real and dtype in dtypes.COMPLEX:
            raise TypeError(located(f"{function.__name__} does not accept {dtype}."))
        wide = dtypes.complex128 if dtype in dtypes.COMPLEX else dtypes.float64
        leaves, tree = trees.flatten(
            function(*(converted(x, wide) for x in operands), **bound.kwargs)
        )
        narrow = lambda x: dtypes.to_complex(dtype) if x.dtype in dtypes.COMPLEX else dtype
        return tree.unflatten([converted(x, narrow(x)) for x in leaves])

    return widened


def as_count(n: ArrayLike) -> Array:
    """Integers made weak: an order or a count is no mixing of types, even to strict promotion."""
    n = as_array(n)
    return converted(n, n.dtype, weak=True) if n.dtype in dtypes.INTEGER else n


def power_series(x: Array, coefficients: Sequence[float]) -> Array:
    """The sum of coefficients[k] * x**k, as a loop, so that a long series is a short program."""
    table = cast(np.array(coefficients), x.dtype)
    return lax.scan(lambda total, c: (total * x + c, None), zeros(x.type), table, reverse=True)[0]

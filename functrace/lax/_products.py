"""Dense products."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.settings import DOT_ALGORITHMS, config
from functrace.lax._arguments import distinct_axes, static_scalar
from functrace.numpy import _matmul, matmul, result_type
from functrace.primitives.matmul import contract
from functrace.primitives.movement import broadcast_to, require_shapes
from functrace.primitives.operators import promote

__all__ = [
    "DotAlgorithmPreset",
    "DotDimensionNumbers",
    "Precision",
    "PrecisionLike",
    "addmm",
    "batch_matmul",
    "dot",
    "dot_general",
]

AxisPairs = tuple[Sequence[int], Sequence[int]]
DotDimensionNumbers = tuple[AxisPairs, AxisPairs]


class Precision(enum.Enum):
    """How exactly a GPU multiplies float32 matrices.

    HIGHEST is full float32, HIGH allows TF32, and DEFAULT follows `default_matmul_precision`.
    """

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2

    @classmethod
    def _missing_(cls, value: object) -> "Precision | None":
        spellings = {
            cls.DEFAULT: (None, "default", "bfloat16", "fastest"),
            cls.HIGH: ("high", "bfloat16_3x", "tensorfloat32"),
            cls.HIGHEST: ("highest", "float32"),
        }
        return next((member for member, names in spellings.items() if value in names), None)


_ALGORITHMS = ["DEFAULT", *DOT_ALGORITHMS, "F64_F64_F64"]
DotAlgorithmPreset = enum.Enum("DotAlgorithmPreset", _ALGORITHMS, module=__name__)  # type: ignore[misc]
DotAlgorithmPreset.__doc__ = """A `precision` that names the types of operands and of their sum.

Each is served by TF32 or by full float32, whichever is at least as accurate. F64_F64_F64 is
refused: convert the operands to float64 instead.
"""
PrecisionLike = str | enum.Enum | tuple[str, str] | tuple[Precision, Precision] | None


def in_preferred_type(
    product: Callable[[Array, Array], Array], lhs: ArrayLike, rhs: ArrayLike, preferred: Any
) -> Array:
    """As in `numpy`, but `lax` refuses a result type of a lower kind than the operands'."""
    if preferred is not None:
        preferred, kinds = dtypes.resolve(preferred), (dtypes.INEXACT, dtypes.COMPLEX)
        for own in map(result_type, (lhs, rhs)):
            if any(own in kind and preferred not in kind for kind in kinds):
                raise TypeError(located(f"preferred_element_type {preferred} cannot hold {own}."))
    return _matmul.in_preferred_type(product, lhs, rhs, preferred)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """A contraction, given ((lhs summed, rhs summed), (lhs batch, rhs batch)) axes.

    Each of the four is a sequence of axes, and those of `lhs` pair off in order with those of
    `rhs`. Products are summed over the first pairs, separately at each position of the second. The
    result has the batch axes, then the other axes of `lhs`, then those of `rhs`. `precision` and
    `preferred_element_type` are as in `numpy.matmul`.

    >>> a, b = jnp.ones((8, 2, 3)), jnp.ones((8, 3, 5))
    >>> ft.lax.dot_general(a, b, (((2,), (1,)), ((0,), (0,)))).shape  # "bij,bjk->bik"
    (8, 2, 5)
    """

    def product(a: Array, b: Array) -> Array:
        summed, batch = (
            (distinct_axes(left, a.ndim), distinct_axes(right, b.ndim))
            for left, right in dimension_numbers
        )
        for side, x in enumerate((a, b)):
            distinct_axes(summed[side] + batch[side], x.ndim)
        return contract(a, b, summed, batch, precision)

    if config.numpy_dtype_promotion == "standard":
        return in_preferred_type(product, lhs, rhs, preferred_element_type)
    with config.override("numpy_dtype_promotion", "standard"):  # these may have any two types
        return in_preferred_type(product, lhs, rhs, preferred_element_type)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """The product of vectors or matrices, or `dot_general` if `dimension_numbers` is given."""
    a, b = as_array(lhs), as_array(rhs)
    if dimension_numbers is None:
        problem = f"lax.dot needs vectors or matrices, not shapes {a.shape} and {b.shape}."
        require_shapes({a.ndim, b.ndim} <= {1, 2}, problem, "Use lax.dot_general.")
        dimension_numbers = (((a.ndim - 1,), (0,)), ((), ()))
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike = None) -> Array:
    """The products of two stacks of matrices with equal leading shapes."""
    a, b = promote(lhs, rhs)
    problem = f"batch_matmul cannot multiply shapes {a.shape} and {b.shape}."
    require_shapes(a.ndim == b.ndim >= 2, problem)
    batch = range(a.ndim - 2)
    return contract(a, b, ([a.ndim - 1], [a.ndim - 2]), (batch, batch), precision)


def addmm(
    c: ArrayLike, a: ArrayLike, b: ArrayLike, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0
) -> Array:
    """alpha * (a @ b) + beta * c, with `c` broadcast to the shape of the product."""
    c, a, b = promote(c, a, b)
    product = as_array(matmul(a, b))
    terms = ((product, alpha), (broadcast_to(c, product.shape), beta))
    first, second = (x if static_scalar(factor) == 1 else x * factor for x, factor in terms)
    return first + second

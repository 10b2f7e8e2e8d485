"""Packing booleans eight to a byte, and unpacking them."""

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.numpy._arguments import require_choice
from functrace.numpy._sorting import along_axis
from functrace.primitives.movement import iota, move_axis, pad_axis, reshaped
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import sum_over

__all__ = ["packbits", "unpackbits"]


def _shifts(bitorder: str) -> Array:
    require_choice(bitorder, "bitorder", "big", "little")
    shifts = iota(size=8, dtype=dtypes.uint8)
    return 7 - shifts if bitorder == "big" else shifts


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Bytes with a bit for each element along `axis`, set where it is nonzero.

    The first element is the highest bit, or the lowest with `bitorder="little"`. Zeros fill the
    last byte. With no `axis` the array is flattened.
    """
    x, axis = along_axis(a, axis)
    if x.dtype not in dtypes.INTEGER | dtypes.BOOL:
        raise TypeError(located(f"packbits needs booleans or integers, not {x.dtype}."))
    bits = converted(converted(move_axis(x, axis, -1), dtypes.bool_), dtypes.uint8)
    bits = pad_axis(bits, x.ndim - 1, 0, -x.shape[axis] % 8)
    bits = reshaped(bits, (*bits.shape[:-1], bits.shape[-1] // 8, 8))
    return move_axis(sum_over(bits << _shifts(bitorder), [x.ndim]), -1, axis)


def unpackbits(
    a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """The bits of bytes along `axis`: the first `count`, or if that is negative all but so many.

    Each byte's highest bit comes first, or its lowest with `bitorder="little"`.
    """
    x, axis = along_axis(a, axis)
    if x.dtype != dtypes.uint8:
        raise TypeError(located(f"unpackbits needs uint8, not {x.dtype}."))
    x = move_axis(x, axis, -1)
    bits = reshaped(x[..., None] >> _shifts(bitorder) & 1, (*x.shape[:-1], 8 * x.shape[-1]))
    bits = pad_axis(bits[..., :count], x.ndim - 1, 0, max((count or 0) - bits.shape[-1], 0))
    return move_axis(bits, -1, axis)

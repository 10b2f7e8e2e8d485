"""Reading the arguments that many NumPy functions share: axes, shapes, `out` and `device`."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.constraints import as_sharding, constrained
from functrace.core.conversion import is_python_scalar, unmasked
from functrace.core.devices import Device, current_device, device_named
from functrace.core.dimensions import Dimension
from functrace.core.dtypes import NUMERIC
from functrace.core.errors import Function, is_ours, located
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import state
from functrace.core.shardings import NamedSharding
from functrace.core.types import Shape
from functrace.primitives.pointwise import convert

Axis = int | Iterable[int] | None
_CONSTRUCTORS = {f"functrace.numpy.{name}" for name in ("_conversion", "_creation", "_dtypes")}
_CONSTRUCTORS.add("functrace.core.constraints")  # which wraps them


def static_int(value: Any, name: str) -> int:
    """An argument that decides a shape, and so must be known while tracing."""
    if type(value) is int or type(value) is Dimension:
        return value  # type: ignore[return-value]  # it serves wherever a length does
    if isinstance(value, Array) and not value.ndim and value.dtype.kind in "iu":
        return int(value.host_value(f"The argument `{name}`", discrete=True))
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(located(f"`{name}` must be an integer, not {value!r}.")) from None


def _is_collection(values: Any) -> bool:
    """Whether this is some library's own class of shapes."""
    kind = type(values)
    return not hasattr(kind, "__index__") and hasattr(kind, "__iter__") and kind is not str


def static_ints(values: Any, name: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if isinstance(values, (Array, np.ndarray)) and values.ndim == 1:
        values = static_values(values, name).tolist()
    if isinstance(values, (tuple, list, range)) or _is_collection(values):
        return tuple([static_int(value, name) for value in values])
    return (static_int(values, name),)


def static_values(values: Any, name: str) -> np.ndarray:
    """The values of an argument that decides a shape, at their own precision."""
    if isinstance(values, Array):
        return values.host_value(f"The argument `{name}`", discrete=True)
    if isinstance(values, (tuple, list)):
        return np.array([static_values(value, name) for value in values])
    return unmasked(values)


def static_shape(shape: Any) -> Shape:
    return static_ints(shape, "shape")


def normalize_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    """An axis counted from the front."""
    axis = static_int(axis, name)
    if not -ndim <= axis < ndim:
        problem = f"{name} {axis} is out of bounds for array of dimension {ndim}."
        raise np.exceptions.AxisError(located(problem))
    return axis % ndim


def normalize_axes(axes: Axis, ndim: int, name: str = "axis") -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple([normalize_axis(axis, ndim, name) for axis in static_ints(axes, name)])
    if len(set(result)) != len(result):
        raise ValueError(located(f"`{name}` has a repeated axis: {axes}."))
    return result


def is_plain_zero(value: Any) -> bool:
    """Whether `value` is a Python zero with no sign bit, which is what `padded` fills with."""
    is_zero = is_python_scalar(value) and value == 0
    return is_zero and math.copysign(1, value.real) == math.copysign(1, value.imag) == 1


def refuse_out(out: Any, name: str) -> None:
    if out is not None:
        problem = f"{name} cannot write into `out`, since arrays are immutable."
        raise NotImplementedError(located(problem, "Use the value that it returns."))


def require_choice(value: Any, name: str, *choices: Any) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(located(f"`{name}` must be one of {listed}, not {value!r}."))


def as_device(device: Any) -> Device:
    """The device that a `device` argument names: itself, by name, or as a sharding."""
    if isinstance(device, str):
        return device_named(device)
    found = list(getattr(device, "device_set", [device]))
    if len(found) != 1 or not isinstance(found[0], Device):
        raise TypeError(located(f"`device` must be one device, not {device!r}."))
    return found[0].local


def placed(x: Array, device: Any = None) -> Array:
    """A new array on `device`, or on the default one. A traced program runs on one device."""
    if isinstance(device, (NamedSharding, PartitionSpec)):
        return constrained(x, as_sharding(device, "`device`"))
    if device is not None:
        target = as_device(device)
        return to_device(x, target) if isinstance(x, ConcreteArray) and not state.trace else x
    if type(x) is not Constant:
        return x
    if not state.trace:
        return to_device(x, current_device())
    # A scalar that the user makes while tracing is a variable, as in JAX, and not a literal. So
    # it is among the `consts` of a jaxpr that closes over it, where libraries put later values.
    is_variable = not x.ndim and x.dtype in NUMERIC and _is_made_for_user()
    return convert(x, dtype=x.dtype, weak=x.weak_type) if is_variable else x


def _is_made_for_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in _CONSTRUCTORS and frame.f_back:
        frame = frame.f_back
    return not is_ours(frame)


class Named(Protocol):
    """The base of the protocols that tell a type checker what a factory's functions take."""

    __name__: str


def named(function: Function, name: str, doc: str) -> Function:
    """Give a function that a factory made its public name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function

"""View rules for pointwise primitives. JAX's take operands of one rank, or scalars."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from functrace import lax
from functrace._jax_compat.jaxpr.array_primitives import PRIMITIVES
from functrace._jax_compat.jaxpr.call_views import shown_as
from functrace._jax_compat.jaxpr.primitive import BY_NAME
from functrace._jax_compat.jaxpr.view import VIEW_RULES, Call, maker, views
from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.tracing import suspended, trace_closed
from functrace.core.types import ArrayType, broadcast_shapes
from functrace.lax._elementwise import _reduce_precision
from functrace.nn._gated import approximate_gelu, sigmoid_weighted
from functrace.primitives import elementary
from functrace.primitives import pointwise as ops
from functrace.primitives.barrier import barrier, labelled
from functrace.primitives.calls import compiled_call
from functrace.primitives.elementary import logistic, tanh
from functrace.primitives.movement import broadcast_to, reshaped


def call(name: str, /, *operands: Array, **params: Any) -> Call:
    """An equation of the first-order primitive that JAX's modules call `name`_p."""
    return Call(PRIMITIVES[f"{name}_p"], *operands, **params)


def _of_one_rank(operands: Sequence[Array]) -> list[Array]:
    rank = max(x.ndim for x in operands)
    return [reshaped(x, (1,) * (rank - x.ndim) + x.shape) if x.ndim else x for x in operands]


def _renamed(name: str, fixed: dict[str, Any], /, *operands: Array, **params: Any) -> Call:
    return call(name, *_of_one_rank(operands), **fixed, **params)


_APPROXIMATED = "cbrt cos exp exp2 expm1 log log1p logistic rsqrt sin sqrt tan tanh".split()  # noqa: SIM905
_PARAMS: dict[str, dict[str, Any]] = {name: {"accuracy": None} for name in _APPROXIMATED}
_PARAMS["mul"] = {"out_dtype": None}
_PARAMS["round"] = {"rounding_method": lax.RoundingMethod.TO_NEAREST_EVEN}
_SAME = {x.core: x.name for x in BY_NAME.values() if x.core}
_SAME |= {ops.stop_gradient: "stop_gradient"}
_SAME |= {_reduce_precision: "reduce_precision"}
for _core, _name in _SAME.items():
    VIEW_RULES[_core] = functools.partial(_renamed, _name, _PARAMS.get(_name, {}))

views(barrier)(lambda *operands: call("optimization_barrier", *operands))
views(labelled)(lambda x, *, label: call("name", x, name=label))
views(ops.bitcast)(lambda x, *, dtype: call("bitcast_convert_type", x, new_dtype=dtype))
views(elementary.integer_pow)(lambda x, *, exponent: call("integer_pow", x, y=exponent))


@views(ops.accumulate)
def _accumulate(*operands: Array) -> Call:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return call("add_jaxvals", *(broadcast_to(x, shape) for x in operands))


def _ordering(name: str, mirrored: str, x: Array, y: Array) -> Call:
    """The core writes `x > 0` as `0 < x`."""
    if isinstance(x, ConcreteArray) and not isinstance(y, ConcreteArray):
        name, x, y = mirrored, y, x
    return _renamed(name, {}, x, y)


views(ops.lt)(functools.partial(_ordering, "lt", "gt"))
views(ops.le)(functools.partial(_ordering, "le", "ge"))


@views(ops.shift_right)
def _shift_right(x: Array, count: Array) -> Call:
    return _renamed(
        f"shift_right_{'logical' if x.dtype.kind == 'u' else 'arithmetic'}", {}, x, count
    )


@views(ops.convert)
def _convert(x: Array, *, dtype: Any, weak: bool) -> Call | Array:
    if isinstance(x, ConcreteArray) and not x.ndim:
        with suspended():
            return ops.convert(x, dtype=dtype, weak=weak)
    return call("convert_element_type", x, new_dtype=dtype, weak_type=weak, sharding=None)


def is_literal(x: Array, value: int) -> bool:
    return (
        isinstance(x, ConcreteArray) and not x.ndim and x.dtype in dtypes.REAL and x.item() == value
    )


@views(ops.select)
def _select(condition: Array, x: Array, y: Array) -> Any:
    if is_literal(x, 0) and (test := maker(condition, ops.le, unshared=True)):
        tested, bound = test.operands
        if tested is y and is_literal(bound, 0):
            return _relu(y, x)
    shape = broadcast_shapes(condition.shape, x.shape, y.shape)
    condition = broadcast_to(condition, shape) if condition.ndim else condition
    return call("select_n", condition, broadcast_to(y, shape), broadcast_to(x, shape))


def _relu(x: Array, zero: Array) -> Call | None:
    """Interpreters know it as a maximum with a derivative of its own."""
    body = trace_closed(lambda x: [ops.select(ops.le(x, zero), zero, x)], [x.type])
    whole = Call(compiled_call, x, body=body, name="relu")
    return shown_as(whole, lambda x: [ops.maximum(x, zero)], own_derivative=True)


# JAX writes these out, and so an interpreter needs no rule that it would not need there.
views(elementary.log2)(lambda x: elementary.log(x) / math.log(2))
views(elementary.log10)(lambda x: elementary.log(x) / math.log(10))
views(elementary.sech_squared)(lambda x: (1 - (y := tanh(x))) * (1 + y))
views(elementary.logistic_slope)(lambda x: (y := logistic(x)) * (1 - y))
views(sigmoid_weighted)(lambda x: x * logistic(x))
views(approximate_gelu)(
    lambda x: x * (0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
)


@views(ops.threefry)
def _threefry(key: Array, counter: Array) -> Call | None:
    def by_words(*pair: Array) -> Array:
        words = [ops.converted(y, dtypes.uint32) for x in pair for y in (x >> 32, x)]
        shape = broadcast_shapes(key.shape, counter.shape)
        words, type = [broadcast_to(x, shape) for x in words], ArrayType(shape, dtypes.uint32)
        high, low = (
            ops.converted(x, key.dtype) for x in call("threefry2x32", *words).emit(type, type)
        )
        return high << 32 | low

    return shown_as(Call(ops.threefry, key, counter), by_words)

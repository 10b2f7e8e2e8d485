"""The pointwise operations of StableHLO, for lowering rules that are written with them."""

from collections.abc import Callable
from typing import Any

from functrace import lax
from functrace._jax_compat.absent import absent

# The name of each builder function, its class, and our function.
_OPERATIONS: list[tuple[str, str, Callable[..., Any]]] = [
    ("abs", "AbsOp", lax.abs),
    ("add", "AddOp", lax.add),
    ("cosine", "CosineOp", lax.cos),
    ("divide", "DivOp", lax.div),
    ("exponential", "ExpOp", lax.exp),
    ("log", "LogOp", lax.log),
    ("maximum", "MaxOp", lax.max),
    ("minimum", "MinOp", lax.min),
    ("multiply", "MulOp", lax.mul),
    ("negate", "NegOp", lax.neg),
    ("power", "PowOp", lax.pow),
    ("select", "SelectOp", lax.select),
    ("sine", "SineOp", lax.sin),
    ("sqrt", "SqrtOp", lax.sqrt),
    ("subtract", "SubtractOp", lax.sub),
    ("tanh", "TanhOp", lax.tanh),
]


class _Operation:
    """What a class such as `AddOp` makes. It may stand for its result as an operand."""

    def __init__(self, result: Any) -> None:
        self.result, self.results = result, [result]


def builder(name: str) -> Any:
    """The function or class of this name. One that is not listed raises when it is called."""
    if name.startswith("_"):
        raise AttributeError(f"StableHLO has no operation {name!r}.")
    function = next((row[2] for row in _OPERATIONS if name in row[:2]), None)
    if function is None:
        remedy = "Write the rule with array functions, as mlir.lower_fun(function)."
        return absent(f"jax._src.lib.mlir.dialects.hlo.{name}", remedy)

    def build(*operands: Any) -> Any:
        result = function(*(x.result if isinstance(x, _Operation) else x for x in operands))
        return _Operation(result) if name.endswith("Op") else result

    return build

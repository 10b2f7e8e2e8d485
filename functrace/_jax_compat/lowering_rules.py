"""JAX's lowering rules, `rule(context, *operands) -> results`, with arrays for MLIR's values.

What such a rule builds is compiled inline, so it fuses with its neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from functrace._jax_compat.rule_tables import core_primitive
from functrace.core.devices import current_device
from functrace.core.errors import located
from functrace.core.primitive import Primitive, Rule
from functrace.core.types import ArrayType
from functrace.transforms.control_flow.callbacks import io_callback, pure_callback

_lowerings: dict[Primitive, dict[str | None, Rule]] = {}  # by platform


class ModuleContext:
    @property
    def platforms(self) -> tuple[str]:
        return (current_device().platform,)

    def add_keepalive(self, keepalive: Any) -> None:
        """Nothing is needed: a program holds its callbacks."""


@dataclass
class LoweringRuleContext:
    primitive: Primitive
    avals_in: Sequence[ArrayType]
    avals_out: Sequence[ArrayType]
    module_context = ModuleContext()

    def replace(self, **changes: Any) -> "LoweringRuleContext":
        return replace(self, **changes)


def lower_fun(fun: Callable[..., Any], multiple_results: bool = True) -> Rule:
    """The lowering rule that computes `fun(*operands, **params)`."""

    def rule(context: LoweringRuleContext, /, *operands: Any, **params: Any) -> list[Any]:
        result = fun(*operands, **params)
        return list(result) if multiple_results else [result]

    return rule


def register_lowering(
    prim: Any,
    rule: Rule,
    platform: str | None = None,
    inline: bool = True,
    cacheable: bool = True,
) -> Rule:
    """Set how jit compiles a primitive. Without a rule, it calls back to the impl."""
    primitive = core_primitive(prim)
    rules = _lowerings.setdefault(primitive, {})
    rules["gpu" if platform == "cuda" else platform] = rule

    def lowering(*operands: Any, **params: Any) -> Any:
        types = [x.type for x in operands]
        context = LoweringRuleContext(primitive, types, primitive.result_types(types, params))
        results = _chosen(rules)(context, *operands, **params)
        return primitive.unlisted(list(results))

    primitive.def_lowering(lowering)
    return rule


def _chosen(rules: dict[str | None, Rule]) -> Rule:
    """A rule is written in array operations, so one for any platform serves on all."""
    return rules.get(current_device().platform) or rules.get(None) or next(iter(rules.values()))


def emit_python_callback(
    ctx: LoweringRuleContext,
    callback: Callable[..., Any],
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[ArrayType],
    result_avals: Sequence[ArrayType],
    *,
    has_side_effect: bool,
    returns_token: bool = True,
    partitioned: bool = False,
    sharding: Any = None,
) -> tuple[list[Any], Any, Any]:
    """The results of `callback(*operands)` when the program runs, the token, and the callback."""
    call = io_callback if has_side_effect else pure_callback
    results = call(lambda *values: list(callback(*values)), list(result_avals), *operands)
    return results, token, callback


def apply_primitive(prim: Primitive, /, *operands: Any, **params: Any) -> Any:
    """An impl for a primitive that has a lowering."""
    if prim.decompose is None:
        problem = f"The primitive {prim} has no lowering to compute its value with."
        raise NotImplementedError(located(problem, "Set one with mlir.register_lowering."))
    return prim.decompose(*operands, **params)

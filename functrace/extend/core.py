"""Primitives of your own.

>>> import numpy as np
>>> cube = Primitive("cube")
>>> _ = cube.def_impl(lambda x: np.asarray(x) ** 3)
>>> _ = cube.def_abstract_eval(lambda x: x)
>>> _ = cube.def_jvp(lambda xs, ts: (cube.bind(*xs), 3 * xs[0] ** 2 * ts[0]))
>>> _ = cube.def_vmap(lambda xs, axes: (cube.bind(*xs), axes[0]))
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from functrace.core import tracing
from functrace.core.array import ARRAY_CLASS, Array, to_device
from functrace.core.conversion import as_array
from functrace.core.devices import CPU, CUDA
from functrace.core.errors import located
from functrace.core.float0 import is_float0
from functrace.core.identities import identity_of
from functrace.core.tracing import Linear, require_concrete, state, suspended
from functrace.core.types import ArrayType
from functrace.primitives.movement import move_axis
from functrace.primitives.operators import cast
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.custom_rules import user_tangent
from functrace.transforms.autodiff.jvp import JVP_RULES, Tangents
from functrace.transforms.batching.interpreter import BATCH_RULES, Axis
from functrace.transforms.flags import Flags

__all__ = ["Linear", "Primitive"]

Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULE_TABLES: tuple[Any, ...] = JVP_RULES, BATCH_RULES


@dataclass(frozen=True)
class _Call:
    """The one parameter of an equation. Rules tell 1 from 1.0, and 0.0 from -0.0, so this does too.

    `takes` has the operands' types, since a buffer does not show that it is weak or holds keys.
    """

    takes: tuple[ArrayType, ...]
    identity: Hashable
    params: dict[str, Any] = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.params)


class Primitive:
    """An operation that transforms treat as a unit. Each `def_` method is also a decorator.

    Operands are arrays. Keyword parameters are static, must be hashable, and go to every rule.
    Set `multiple_results` if the result is a list of arrays.
    """

    def __init__(self, name: str) -> None:
        self.name, self.multiple_results = name, False
        self._impl: Callable[..., Any] | None = None
        self._abstract_eval: Callable[..., Any] | None = None
        self._core = tracing.Primitive(name, self._infer, self._run, multiple_results=True)

    def __repr__(self) -> str:
        return self.name

    def __getstate__(self) -> tuple[Any, ...]:
        return vars(self), [table.get(self._core) for table in _RULE_TABLES]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])
        for table, rule in zip(_RULE_TABLES, state[1]):
            if rule:
                table[self._core] = rule

    def bind(self, *operands: Any, **params: Any) -> Any:
        """Apply the primitive."""
        arrays = [as_array(x, f"An operand of {self.name}") for x in operands]
        if state.trace is None and self._abstract_eval is None:
            return self._require(self._impl, "def_impl")(*arrays, **params)
        identity = tuple((name, identity_of(value)) for name, value in params.items())
        results = self._core(*arrays, call=_Call(tuple(x.type for x in arrays), identity, params))
        return results if self.multiple_results else results[0]

    def def_impl(self, impl: Rule) -> Rule:
        """Set `impl(*arrays)`, the value. It may use NumPy; compiled code calls back to it."""
        self._impl = impl
        return impl

    def def_abstract_eval(self, abstract_eval: Rule) -> Rule:
        """Set `abstract_eval(*types)`, the `core.ShapedArray` of the result. Transforms need it."""
        self._abstract_eval = abstract_eval
        return abstract_eval

    def def_lowering(self, lowering: Rule) -> Rule:
        """Set `lowering(*arrays)`, the value from other operations, which jit compiles inline."""
        self._core.decompose = lambda *operands, call: self._checked(
            "lowering", lowering(*operands, **call.params), call
        )
        return lowering

    def def_jvp(self, jvp: Rule) -> Rule:
        """Set `jvp(primals, tangents) -> (result, its tangent)`. Reverse mode transposes it."""

        def rule(primals: Sequence[Array], tangents: Tangents, *, call: _Call) -> Any:
            given = tuple(user_tangent(t, x.type) for t, x in zip(tangents, primals))
            result, tangent = jvp(tuple(primals), given, **call.params)
            return tuple(self._checked("jvp rule", x, call) for x in (result, tangent))

        JVP_RULES[self._core] = rule
        return jvp

    def def_transpose(self, transpose: Rule) -> Rule:
        """Set `transpose(cotangent, *operands)`, for a primitive that a jvp applies to tangents.

        It returns a cotangent for each operand that is a `Linear`, and None for the others.
        """

        def rule(cotangents: Tangents, *operands: Any, call: _Call) -> Tangents:
            given = list(map(user_tangent, cotangents, self._infer(*call.takes, call=call)))
            cotangent = given if self.multiple_results else given[0]
            results = transpose(cotangent, *operands, **call.params)
            return [
                cast(result, x.type.dtype) if isinstance(x, Linear) and result is not None else None
                for result, x in zip(results, operands, strict=True)
            ]

        self._core.transpose = rule
        return transpose

    def def_vmap(self, vmap: Rule) -> Rule:
        """Set `vmap(operands, axes) -> (result, its axis)`. An unmapped value's axis is None."""

        def rule(axis: Axis, batched: Flags, *operands: Array, call: _Call) -> Any:
            axes = tuple(0 if flag else None for flag in batched)
            results, places = map(self._listed, vmap(operands, axes, **call.params))
            pairs = zip(map(as_array, results), places, strict=True)
            moved = [x if place is None else move_axis(x, place, 0) for x, place in pairs]
            flags = [place is not None for place in places]
            types = zip(self._infer(*call.takes, call=call), flags)
            expected = [axis.added_to(type) if flag else type for type, flag in types]
            return self._conformed("vmap rule", moved, expected), flags

        BATCH_RULES[self._core] = rule
        return vmap

    def _listed(self, value: Any) -> list[Any]:
        return list(value) if self.multiple_results else [value]

    def _require(self, rule: Callable[..., Any] | None, method: str) -> Callable[..., Any]:
        if rule is None:
            problem = f"The primitive {self.name} lacks a rule that this call needs."
            raise NotImplementedError(located(problem, f"Set it with .{method}(...)."))
        return rule

    def _infer(self, *types: ArrayType, call: _Call) -> list[ArrayType]:
        rule = self._require(self._abstract_eval, "def_abstract_eval")
        return list(map(leaf_type, self._listed(rule(*types, **call.params))))

    def _checked(self, what: str, value: Any, call: _Call) -> list[Any]:
        """What a rule returned, in the types that `abstract_eval` promised."""
        return self._conformed(what, self._listed(value), self._infer(*call.takes, call=call))

    def _conformed(self, what: str, results: list[Any], types: list[ArrayType]) -> list[Any]:
        shapes = [getattr(x, "shape", ()) for x in results]
        if shapes != [type.shape for type in types]:
            problem = f"The {what} of {self.name} gave shapes {shapes}, not those of {types}."
            raise TypeError(located(problem, "Make it agree with the abstract_eval rule."))
        pairs = zip(results, types)
        return [None if is_float0(x) else cast(x, t.dtype, t.weak_type) for x, t in pairs]

    def _run(self, xp: Any, *buffers: Any, call: _Call) -> list[Any]:
        device = CPU if xp is CPU.xp else CUDA
        # Compiled code reuses its buffers, and the rule may keep what it is given.
        arrays = [ARRAY_CLASS[device](x.copy(), type) for x, type in zip(buffers, call.takes)]
        with suspended():
            value = device.left(self._require(self._impl, "def_impl"))(*arrays, **call.params)
            results = self._checked("impl", value, call)
        return [to_device(require_concrete(x), device).buffer for x in results]

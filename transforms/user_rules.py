"""Adapters from the rules that a user gives a `Primitive` to the signatures of the rule tables.

They materialize symbolic zeros, and check what a rule returns against the abstract evaluation.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.conversion import as_array
from functrace.core.devices import current_device, device_of
from functrace.core.dtypes import INEXACT
from functrace.core.eager import ByType
from functrace.core.errors import located
from functrace.core.float0 import is_float0
from functrace.core.primitive import USER_RULE_ADAPTERS, Linear, Primitive, Rule, require_concrete
from functrace.core.settings import config
from functrace.core.tracing import suspended
from functrace.core.types import ArrayType
from functrace.primitives.movement import move_axis
from functrace.primitives.operators import cast
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.symbolic_zeros import user_tangent
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.flags import Flags


def _conformed(
    primitive: Primitive, what: str, value: Any, types: Sequence[ArrayType], zeros: bool = False
) -> list[Any]:
    """The results that a rule returned, in these types. With `zeros`, any may be None."""
    results = primitive.listed(value)
    shapes = [getattr(x, "shape", ()) for x in results]
    triples = zip(results, shapes, types)
    if len(results) != len(types) or any(
        not zeros if x is None else shape != type.shape for x, shape, type in triples
    ):
        problem = f"The {what} of {primitive} gave shapes {shapes}, not those of {types}."
        raise TypeError(located(problem, "Make it agree with the abstract_eval rule."))
    pairs = zip(results, types)
    return [None if x is None or is_float0(x) else cast(x, t.dtype, t.weak_type) for x, t in pairs]


def _abstract_eval(primitive: Primitive, rule: Rule) -> Rule:
    def infer(*types: ArrayType, **params: Any) -> Any:
        return primitive.unlisted(list(map(leaf_type, primitive.listed(rule(*types, **params)))))

    return infer


class _UserImpl(ByType):
    """We pass an array module first. An interpreter calls `primitive.impl(*arrays)`, as in JAX."""

    def __init__(self, choose: Rule, rule: Rule) -> None:
        super().__init__(choose)
        self.rule = rule

    def __call__(self, /, *arguments: Any, **params: Any) -> Any:
        has_module = arguments and isinstance(arguments[0], ModuleType)
        return (super().__call__ if has_module else self.rule)(*arguments, **params)


def _impl(primitive: Primitive, rule: Rule) -> Rule:
    """It goes by the operands' types, as a buffer does not show that it is weak or holds keys."""

    def for_types(xp: Any, /, *types: ArrayType, **params: Any) -> Rule:
        device, expected = device_of(xp), primitive.result_types(types, params)

        def run(*buffers: Any) -> Any:
            # Compiled code reuses its buffers, and the rule may keep what it is given.
            arrays = [ConcreteArray(x.copy(), type, device) for x, type in zip(buffers, types)]
            # The arrays that it makes must be beside those that it is given.
            is_default = current_device().name == device.name
            with suspended(), config.swapped({} if is_default else {"device": device.name}):
                value = device.left(rule)(*arrays, **params)
                results = _conformed(primitive, "impl", value, expected)
            placed = [to_device(require_concrete(x), device) for x in results]
            return primitive.unlisted([x.buffer for x in placed])

        return run

    return _UserImpl(for_types, rule)


def _lowering(primitive: Primitive, rule: Rule) -> Rule:
    def decompose(*operands: Array, **params: Any) -> Any:
        value = rule(*operands, **params)
        types = primitive.result_types([x.type for x in operands], params)
        return primitive.unlisted(_conformed(primitive, "lowering", value, types))

    return decompose


def _jvp(primitive: Primitive, rule: Rule, symbolic_zeros: bool) -> Rule:
    def jvp(primals: Sequence[Array], tangents: Tangents, /, **params: Any) -> Any:
        types = [x.type for x in primals]
        given = tangents if symbolic_zeros else map(user_tangent, tangents, types)
        result, tangent = rule(tuple(primals), tuple(given), **params)
        types = primitive.result_types(types, params)
        results = _conformed(primitive, "jvp rule", result, types)
        found = _conformed(primitive, "jvp rule", tangent, types, zeros=True)
        return results, [t if x.dtype in INEXACT else None for t, x in zip(found, results)]

    return jvp


def _transpose(primitive: Primitive, rule: Rule, symbolic_zeros: bool) -> Rule:
    def transpose(cotangents: Tangents, /, *operands: Any, **params: Any) -> Tangents:
        types = primitive.result_types([x.type for x in operands], params)
        given = cotangents if symbolic_zeros else list(map(user_tangent, cotangents, types))
        results = rule(primitive.unlisted(given), *operands, **params)
        return [
            cast(result, x.type.dtype) if isinstance(x, Linear) and result is not None else None
            for result, x in zip(results, operands, strict=True)
        ]

    return transpose


def _vmap(primitive: Primitive, rule: Rule) -> Rule:
    return with_axis(primitive, lambda axis, /, *arguments, **params: rule(*arguments, **params))


def with_axis(primitive: Primitive, rule: Rule) -> Rule:
    """A batching rule from `rule(axis, operands, their axes) -> (result, its axis)`."""

    def batch(axis: Axis, batched: Flags, /, *operands: Array, **params: Any) -> Any:
        axes = tuple(0 if flag else None for flag in batched)
        results, places = map(primitive.listed, rule(axis, operands, axes, **params))
        pairs = zip(map(as_array, results), places, strict=True)
        moved = [x if place is None else move_axis(x, place, 0) for x, place in pairs]
        flags = [place is not None for place in places]
        items = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched)]
        types = zip(primitive.result_types(items, params), flags)
        expected = [axis.added_to(type) if flag else type for type, flag in types]
        return _conformed(primitive, "vmap rule", primitive.unlisted(moved), expected), flags

    return batch


USER_RULE_ADAPTERS.update(abstract_eval=_abstract_eval, impl=_impl, lowering=_lowering)
USER_RULE_ADAPTERS.update(jvp=_jvp, transpose=_transpose, vmap=_vmap)

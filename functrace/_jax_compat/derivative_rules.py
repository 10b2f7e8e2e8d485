"""JAX's form of jvp and transpose rules, where a zero or a linear operand is an object."""

import functools
from collections.abc import Sequence
from typing import Any

from functrace._jax_compat.rule_tables import RuleTable, program_of
from functrace.core.conversion import as_array
from functrace.core.dtypes import float0
from functrace.core.errors import NotLinearError, located
from functrace.core.float0 import is_float0
from functrace.core.primitive import JVP_RULES, TRANSPOSE_RULES, Linear, Primitive, Rule
from functrace.core.tree_nodes import Rule as NodeRule
from functrace.core.tree_nodes import register
from functrace.core.types import ArrayType
from functrace.primitives.movement import broadcast_to, zeros
from functrace.primitives.reductions import sum_to_shape
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.jvp import evaluate_jvp
from functrace.transforms.autodiff.symbolic_zeros import user_tangent
from functrace.transforms.autodiff.transpose import evaluate_transpose


class CustomVJPException(Exception):
    """JAX's refusal to differentiate by what a custom_vjp closes over. Here that works."""


class _TypeOnly:
    """A pytree with no leaves, so that a rule can pass it through vmap."""

    __slots__ = ("aval",)

    def __init__(self, aval: ArrayType) -> None:
        self.aval = aval

    def __init_subclass__(cls) -> None:
        register(cls, NodeRule(lambda node: ((), node.aval), lambda aval, _: cls(aval)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.aval})"


class Zero(_TypeOnly):
    """A tangent or cotangent that is known to be zero."""

    @staticmethod
    def from_primal_value(val: Any) -> "Zero":
        return Zero(leaf_type(val).to_tangent_aval())

    def instantiate(self) -> Any:
        return zeros_like_aval(self.aval)


class UndefinedPrimal(_TypeOnly):
    """An operand that a transpose rule must return the cotangent of."""


def is_undefined_primal(x: Any) -> bool:
    return type(x) is UndefinedPrimal


def zeros_like_aval(aval: ArrayType) -> Any:
    return user_tangent(None, aval) if aval.dtype == float0 else zeros(aval)


def instantiate_zeros(tangent: Any) -> Any:
    return tangent.instantiate() if type(tangent) is Zero else tangent


def add_tangents(x: Any, y: Any) -> Any:
    return y if type(x) is Zero else x if type(y) is Zero or is_float0(x) else x + y


def _with_zeros(tangents: Sequence[Any], types: Sequence[ArrayType]) -> list[Any]:
    pairs = zip(tangents, types, strict=True)
    return [Zero(type.to_tangent_aval()) if t is None else t for t, type in pairs]


def _with_nones(tangents: Sequence[Any]) -> list[Any]:
    return [None if t is None or type(t) is Zero or is_float0(t) else as_array(t) for t in tangents]


def _install_jvp(primitive: Primitive, rule: Rule) -> None:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
        given = _with_zeros(tangents, [x.type for x in primals])
        result, tangent = rule(primals, tuple(given), **params)
        return result, primitive.unlisted(_with_nones(primitive.listed(tangent)))

    primitive.def_jvp(jvp, symbolic_zeros=True)


def _expose_jvp(primitive: Primitive, rule: Rule) -> Rule:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
        arrays, given = list(map(as_array, primals)), _with_nones(tangents)
        if any(t is not None for t in given):
            results, found = rule(arrays, given, **params)
        else:
            results = primitive.apply(arrays, params)
            found = [None] * len(results)
        found = [t if t is None else broadcast_to(t, x.shape) for t, x in zip(found, results)]
        found = _with_zeros(found, [x.type for x in results])
        return primitive.unlisted(results), primitive.unlisted(found)

    return jvp


def _install_transpose(primitive: Primitive, rule: Rule) -> None:
    def transpose(cotangent: Any, /, *operands: Any, **params: Any) -> Any:
        cotangents = primitive.listed(cotangent)
        if any(x is None for x in cotangents):
            types = primitive.result_types([x.type for x in operands], params)
            cotangents = _with_zeros(cotangents, types)
        given = [UndefinedPrimal(x.type) if isinstance(x, Linear) else x for x in operands]
        results = rule(primitive.unlisted(cotangents), *given, **params)
        if results is Zero:  # the class itself says that all are zero
            return [None] * len(operands)
        if not isinstance(results, (tuple, list)) or len(results) != len(operands):
            problem = f"The transpose rule of {primitive} must return {len(operands)} cotangents."
            raise TypeError(located(problem, "Give None for an operand that is not linear."))
        return _with_nones(results)

    primitive.def_transpose(transpose, symbolic_zeros=True)


def _expose_transpose(primitive: Primitive, rule: Rule) -> Rule:
    def transpose(cotangent: Any, /, *operands: Any, **params: Any) -> list[Any]:
        cotangents = _with_nones(primitive.listed(cotangent))
        given = [Linear(x.aval) if is_undefined_primal(x) else as_array(x) for x in operands]
        is_zero = all(x is None for x in cotangents)
        results = [None] * len(given) if is_zero else rule(cotangents, *given, **params)

        def shown(result: Any, operand: Any) -> Any:
            if not isinstance(operand, Linear):
                return None
            type = operand.type
            return Zero(type) if result is None else sum_to_shape(result, type.shape)

        return list(map(shown, results, given))

    return transpose


def _jvp_of(primitive: Primitive, primals: Any, tangents: Any, /, **params: Any) -> Any:
    return evaluate_jvp(program_of(primitive, [x.type for x in primals], params), primals, tangents)


def _transpose_of(primitive: Primitive, cotangents: Any, /, *operands: Any, **params: Any) -> Any:
    program = program_of(primitive, [x.type for x in operands], params)
    return evaluate_transpose(program, operands, cotangents)


primitive_jvps = RuleTable(JVP_RULES, _install_jvp, _expose_jvp, _jvp_of)
primitive_transposes = RuleTable(
    TRANSPOSE_RULES, _install_transpose, _expose_transpose, _transpose_of
)


def get_primitive_transpose(primitive: Primitive) -> Rule:
    if primitive not in primitive_transposes:
        raise NotImplementedError(located(f"The primitive {primitive} has no transpose rule."))
    return primitive_transposes[primitive]


def _define_by_operand(primitive: Primitive, rules: Sequence[Any], with_result: bool) -> None:
    if primitive.multiple_results:
        problem = f"{primitive} has multiple results, so it needs one rule for all its operands."
        raise TypeError(located(problem, "Assign it to ad.primitive_jvps[primitive]."))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
        result = primitive.bind(*primals, **params)
        arguments = (result, *primals) if with_result else primals
        used = [(rule, t) for rule, t in zip(rules, tangents) if rule and type(t) is not Zero]
        terms = [rule(t, *arguments, **params) for rule, t in used]
        return result, functools.reduce(add_tangents, terms, Zero.from_primal_value(result))

    primitive_jvps[primitive] = jvp


def defjvp(primitive: Primitive, *jvprules: Rule | None) -> None:
    """Set a rule `(tangent, *operands)` for each operand. None is a zero derivative."""
    _define_by_operand(primitive, jvprules, with_result=False)


def defjvp2(primitive: Primitive, *jvprules: Rule | None) -> None:
    """Set a rule `(tangent, result, *operands)` for each operand."""
    _define_by_operand(primitive, jvprules, with_result=True)


def deflinear2(primitive: Primitive, transpose_rule: Rule) -> None:
    """Declare a primitive linear in all its operands, with the rule `(cotangent, *operands)`."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> Any:
        result = primitive.bind(*primals, **params)
        return result, primitive.bind(*map(instantiate_zeros, tangents), **params)

    primitive_jvps[primitive], primitive_transposes[primitive] = jvp, transpose_rule


def deflinear(primitive: Primitive, transpose_rule: Rule) -> None:
    """`deflinear2`, for a rule that takes only the cotangent."""
    deflinear2(primitive, lambda cotangent, /, *_, **params: transpose_rule(cotangent, **params))


def defbilinear(prim: Primitive, lhs_rule: Rule, rhs_rule: Rule) -> None:
    """Declare a primitive linear in each of two operands, with rules `(cotangent, x, y)`."""

    def transpose(cotangent: Any, x: Any, y: Any, /, **params: Any) -> Any:
        if is_undefined_primal(x) and is_undefined_primal(y):
            raise NotLinearError(located(f"{prim} is not linear in both its operands at once."))
        if is_undefined_primal(x):
            return lhs_rule(cotangent, x, y, **params), None
        return None, rhs_rule(cotangent, x, y, **params)

    by_left = lambda tangent, x, y, /, **params: prim.bind(tangent, y, **params)
    defjvp(prim, by_left, lambda tangent, x, y, /, **params: prim.bind(x, tangent, **params))
    primitive_transposes[prim] = transpose

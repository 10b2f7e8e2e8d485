"""Symbolic shapes, for `eval_shape` and `make_jaxpr`. Programs cannot be exported."""

import ast
import collections
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from functrace import tree_util
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dimensions import Dimension, max_dim, min_dim, variable
from functrace.core.errors import TracedValueError, located
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.transforms.abstract import ShapeDtypeStruct, leaf_type

__all__ = ["SymbolicScope", "is_symbolic_dim", "symbolic_args_specs", "symbolic_shape"]

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_FUNCTIONS = {"max": max_dim, "min": min_dim, "floordiv": operator.floordiv, "mod": operator.mod}


class SymbolicScope:
    """Bounds on dimension variables, such as "n >= 2" or "n <= 512". Each is at least 1."""

    def __init__(self, constraints_str: Sequence[str] = ()) -> None:
        self._bounds: dict[str, Any] = collections.defaultdict(lambda: (1, math.inf))
        for constraint in constraints_str:
            found = re.fullmatch(r"\s*([^\W\d]\w*)\s*([<>=])=\s*(\d+)\s*", constraint)
            if not found:
                problem = f"The constraint {constraint!r} is not supported."
                advice = 'Compare one variable with a number, as in "n >= 2".'
                raise NotImplementedError(located(problem, advice))
            name, relation, value = found[1], found[2], int(found[3])
            low, high = self._bounds[name]
            low = low if relation == "<" else max(low, value)
            high = high if relation == ">" else min(high, value)
            if low > high:
                raise ValueError(located(f"No value of {name} meets {list(constraints_str)}."))
            self._bounds[name] = low, high

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return variable(name, *self._bounds[name])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right))
            case ast.Call(func=ast.Name(id=name), args=[left, right]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](self._evaluate(left), self._evaluate(right))
        raise ValueError(located(f"{ast.unparse(node)!r} is not a dimension."))


def is_symbolic_dim(p: Any) -> bool:
    """Whether a length is symbolic."""
    return isinstance(p, Dimension)


def symbolic_shape(
    shape_spec: str | None,
    *,
    constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
    like: Sequence[int | None] | None = None,
) -> tuple[Any, ...]:
    """A shape from text such as "batch, 2 * n + 1, 8".

    `_` stands for one length of the shape `like`, and a final `...` for all that remain. Variables
    are equal if they have the same name and the same bounds. `constraints` are bounds such as "n >=
    2". A `scope` holds those for several shapes.
    """
    if scope and constraints:
        raise ValueError(located("Give symbolic_shape `scope` or `constraints`, not both."))
    scope, text = scope or SymbolicScope(constraints), "..." if shape_spec is None else shape_spec
    try:
        tree = ast.parse(text.strip().replace("^", "**") or "()", mode="eval").body
    except SyntaxError:
        raise ValueError(located(f"{text!r} is not a shape.")) from None
    nodes: list[Any] = list(tree.elts) if isinstance(tree, ast.Tuple) else [tree]
    if like is not None and nodes and getattr(nodes[-1], "value", None) is ...:
        nodes[-1:] = [ast.Name("_")] * (len(like) - len(nodes) + 1)
    given = [None] * len(nodes) if like is None else like
    shape = tuple(
        known if getattr(node, "id", None) == "_" else scope._evaluate(node)
        for node, known in zip(nodes, given)
    )
    differ = any(isinstance(n, int) and known not in (None, n) for n, known in zip(shape, given))
    if differ or len(nodes) != len(given) or None in shape:
        raise ValueError(located(f"The shape {text!r} does not fit like={like}."))
    return shape


def symbolic_args_specs(
    args: Any,
    shapes_specs: Any,
    constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
) -> Any:
    """A `ShapeDtypeStruct` for each array. `shapes_specs` is a prefix of `args`, of shape texts."""

    def abstract(spec: str | None, x: Any) -> ShapeDtypeStruct:
        own = leaf_type(x)
        shape = symbolic_shape(spec, constraints=constraints, scope=scope, like=own.shape)
        return ShapeDtypeStruct(shape, own.dtype)

    if isinstance(shapes_specs, list) and isinstance(args, tuple):
        shapes_specs = tuple(shapes_specs)
    each = lambda spec, part: tree_util.tree_map(lambda x: abstract(spec, x), part)
    return tree_util.tree_map(each, shapes_specs, args, is_leaf=lambda spec: spec is None)


def _no_value(xp: Any, *, length: Dimension, type: ArrayType) -> NoReturn:
    problem = f"The symbolic dimension {length} has no value."
    raise TracedValueError(located(problem, "It can be used only inside eval_shape or make_jaxpr."))


_dimension = Primitive("dimension", infer=lambda *, length, type: type, impl=_no_value)


def dimension_value(length: Dimension, dtype: Any, weak: bool) -> Array:
    """A symbolic dimension as a traced scalar."""
    dtype = dtypes.default_int() if dtype is None else dtype
    return _dimension(length=length, type=ArrayType((), dtype, weak))

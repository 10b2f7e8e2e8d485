"""Primitives, and the table of rules for each transform.

Applying a primitive runs it eagerly, or appends an equation to the innermost trace.
"""

import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from functrace.core import dtypes, nans
from functrace.core.array import CONCRETE, Array, ConcreteArray, common_device, to_device
from functrace.core.conversion import as_array
from functrace.core.devices import Device, load
from functrace.core.eager import Operation, remember, specialized
from functrace.core.errors import hide_our_frames, located, origin
from functrace.core.identities import identity_of
from functrace.core.settings import config
from functrace.core.sharded_array import ShardedArray
from functrace.core.types import ArrayType

_EAGER_CODE = "functrace.transforms.jit.eager_control_flow"

Rule = Callable[..., Any]
UserRule = TypeVar("UserRule", bound=Rule)

# In these rules, results and their tangents and cotangents are always lists, and None is the
# symbolic zero. A rule is called only if some tangent or cotangent is not zero.
#
# rule(primals, tangents, **params) -> (results, tangents). Each is broadcast to its result's shape.
JVP_RULES: dict["Primitive", Rule] = {}
# rule(cotangents, *operands, **params) -> a cotangent for each `Linear` operand, else None.
TRANSPOSE_RULES: dict["Primitive", Rule] = {}
# rule(axis, batched, *operands, **params) -> (results, batched). Flagged values have a batch axis,
# which is their first.
BATCH_RULES: dict["Primitive", Rule] = {}
# rule(equation, unknown operands) -> (known equations, unknown equations), which between them
# define the equation's results. Without a rule, one unknown operand makes every result unknown.
PARTIAL_EVAL_RULES: dict["Primitive", Rule] = {}
# rule(*arrays, **params) -> results. How a higher-order primitive runs outside a trace, where the
# compiler has a faster way than its `impl`.
EAGER_RULES: dict["Primitive", Rule] = {}
_TABLES = JVP_RULES, TRANSPOSE_RULES, BATCH_RULES, PARTIAL_EVAL_RULES, EAGER_RULES

# adapter(primitive, a user's rule, **options) -> a rule with our signature, by the kind of rule.
# Adapters apply primitives themselves, so they are defined above this layer, in `user_rules`.
USER_RULE_ADAPTERS: dict[str, Callable[..., Rule]] = {}


class Linear(NamedTuple):
    """Stands for an operand that a transpose rule must return the cotangent of."""

    type: ArrayType


class _State(threading.local):
    trace: Any = None  # the innermost `Trace`, if there is one
    # A custom rule runs after the traces that it closed over have ended. These values take the
    # place of those traces' variables.
    substitutes: Mapping[Any, Array] = {}

    def __reduce__(self) -> str:
        return "state"


state = _State()


class Primitive:
    """An operation that transforms treat as a unit.

    Operands are arrays. Keyword parameters are static, must be hashable, and go to every rule.
    Make your own from a name and the `def_` methods, each of which is also a decorator. Set
    `multiple_results` if the result is a list of arrays.
    """

    # `fill(xp, results, *buffers, **params)`: for a host call, an `impl` that writes in place.
    fill: Rule | None = None

    def __init__(
        self,
        name: str,
        infer: Rule | None = None,
        impl: Rule | None = None,
        jvp: Rule | None = None,
        transpose: Rule | None = None,
        batch: Rule | None = None,
        *,
        decompose: Rule | None = None,
        index_map: Rule | None = None,
        view: bool = False,
        cost: int = 1,
        native: bool = False,
        role: Literal["product", "sum", "comparison", "passes"] | None = None,
        composite: bool = False,
        linear: bool = False,
        pointwise: bool = False,
        multiple_results: bool = False,
        runs_programs: bool = False,
        has_effects: bool = False,
        mergeable: bool = True,
    ) -> None:
        """The library's own primitives are declared in one call, with rules in concise forms.

        infer(*types, **params): the result's type; raises on bad operands.
        impl(xp, *buffers, **params): the result, computed with NumPy or CuPy. It must not write to
            its operands. With `runs_programs`, `impl(*arrays, **params)` returns a list of arrays.
        jvp(tangents, result, *operands, **params): the result's tangent. An operation that is
            `linear` in its one inexact operand needs none.
        transpose(cotangent, *operands, **params): as in `TRANSPOSE_RULES`.
        batch(batched, *operands, **params): the result with a leading batch axis.
        decompose(*operands, **params): the same result from simpler primitives, for the compiler;
            or None to decline. A primitive that the compiler can neither lower nor decompose is a
            host call to `impl`. A `composite` is first offered to the back end's custom lowerings.
        index_map(indices, equation, point): for data movement, the operand elements that give one
            element of the result; see `primitives.index_maps`. A `view` always reads just one.
        cost: roughly how many simple operations an element takes; 0 for mere index arithmetic.
        native: the compiler generates code for it, although it cannot be inlined into a kernel.
        role: what FMA contraction must know of a pointwise operation. One that "passes" may return
            an operand, up to its sign or a constant factor.
        mergeable: whether CSE may compute two equal equations once.

        With `multiple_results`, each result, tangent of a result and cotangent above is a list.
        """
        self.name, self.decompose, self._has_type_rule = name, decompose, infer is not None
        self.infer = infer or functools.partial(_missing_rule, name, "def_abstract_eval")
        self.impl = self._user_impl = impl or functools.partial(_missing_rule, name, "def_impl")
        self.composite, self.pointwise, self.mergeable = composite, pointwise, mergeable
        self.multiple_results, self.runs_programs = multiple_results, runs_programs
        self.has_effects, self.native, self.role = has_effects, native, role
        self.index_map, self.is_view, self.cost = index_map, view, cost
        # A plain primitive's parameters mean the same whenever they are equal (a user's rules may
        # tell 1 from 1.0), so its result type and its eager form are cached by them.
        self.is_plain = infer is not None and not (multiple_results or runs_programs or has_effects)
        self._inferred: dict[Hashable, ArrayType] = {}
        self._operations: dict[Hashable, Callable[[list[Any]], Array]] = {}
        if tangent := self._linear_tangent if linear else jvp:
            JVP_RULES[self] = _JvpFromTangent(self, tangent)
        if transpose:
            TRANSPOSE_RULES[self] = functools.partial(self._transpose, transpose)
        if batch:
            BATCH_RULES[self] = functools.partial(self._batch, batch)

    def _linear_tangent(
        self, tangents: Sequence[Any], result: Any, *operands: Array, **params: Any
    ) -> Any:
        return self(*[x if t is None else t for x, t in zip(operands, tangents)], **params)

    def _transpose(self, rule: Rule, cotangents: Any, /, *operands: Any, **params: Any) -> Any:
        return rule(self.unlisted(cotangents), *operands, **params)

    def _batch(self, rule: Rule, axis: Any, /, *arguments: Any, **params: Any) -> Any:
        results = rule(*arguments, **params)
        return (results, [True] * len(results)) if self.multiple_results else ([results], [True])

    def listed(self, result: Any) -> list[Any]:
        """What a call returns, as a list however many results there are."""
        return list(result) if self.multiple_results else [result]

    def unlisted(self, results: Sequence[Any]) -> Any:
        """The inverse of `listed`."""
        return results if self.multiple_results else results[0]

    def def_impl(self, impl: UserRule) -> UserRule:
        """Set `impl(*arrays)`, the value. It may use NumPy; compiled code calls back to it."""
        self.impl, self._user_impl = USER_RULE_ADAPTERS["impl"](self, impl), impl
        return impl

    def def_abstract_eval(self, abstract_eval: UserRule) -> UserRule:
        """Set `abstract_eval(*types)`, the `core.ShapedArray` of the result. Transforms need it."""
        self.infer = USER_RULE_ADAPTERS["abstract_eval"](self, abstract_eval)
        self._has_type_rule = True
        return abstract_eval

    def def_effectful_abstract_eval(self, abstract_eval: UserRule) -> UserRule:
        """The same, for a rule that returns (result, a set of effects).

        Once it has named an effect, calls of the primitive run in order, even if they are unused.
        """

        def result_only(*types: ArrayType, **params: Any) -> Any:
            result, effects = abstract_eval(*types, **params)
            self.has_effects = self.has_effects or bool(effects)
            return result

        self.def_abstract_eval(result_only)
        return abstract_eval

    def abstract_eval(self, /, *types: ArrayType, **params: Any) -> tuple[Any, frozenset[Any]]:
        """The `core.ShapedArray` of the result, and a set that is empty unless it has effects."""
        result = self.unlisted(self.result_types(types, params))
        return result, frozenset([self] if self.has_effects else [])

    def def_lowering(self, lowering: UserRule) -> UserRule:
        """Set `lowering(*arrays)`, the value from other operations, which jit compiles inline."""
        self.decompose = USER_RULE_ADAPTERS["lowering"](self, lowering)
        return lowering

    def def_jvp(self, jvp: UserRule, symbolic_zeros: bool = False) -> UserRule:
        """Set `jvp(primals, tangents) -> (result, its tangent)`. Reverse mode transposes it.

        With `symbolic_zeros`, a tangent that is known to be zero arrives as None. The rule may
        always return None for one.
        """
        JVP_RULES[self] = USER_RULE_ADAPTERS["jvp"](self, jvp, symbolic_zeros)
        return jvp

    def def_transpose(self, transpose: UserRule, symbolic_zeros: bool = False) -> UserRule:
        """Set `transpose(cotangent, *operands)`, for a primitive that a jvp applies to tangents.

        It returns a cotangent for each operand that is a `Linear`, and None for the others. With
        `symbolic_zeros`, a result's cotangent that is known to be zero arrives as None.
        """
        TRANSPOSE_RULES[self] = USER_RULE_ADAPTERS["transpose"](self, transpose, symbolic_zeros)
        return transpose

    def def_vmap(self, vmap: UserRule) -> UserRule:
        """Set `vmap(operands, axes) -> (result, its axis)`. An unmapped value's axis is None."""
        BATCH_RULES[self] = USER_RULE_ADAPTERS["vmap"](self, vmap)
        return vmap

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One of ours is pickled by name, since the compiler knows it by its identity."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("functrace."):
                for name, value in list(vars(module).items()):
                    if value is self:
                        return pkgutil.resolve_name, (f"{module_name}:{name}",)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> tuple[Any, ...]:
        return vars(self), [table.get(self) for table in _TABLES]

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        vars(self).update(saved[0])
        for table, rule in zip(_TABLES, saved[1]):
            if rule:
                table[self] = rule

    def bind(self, /, *operands: Any, **params: Any) -> Any:
        """Apply the primitive to arrays, NumPy arrays or scalars."""
        arrays = [as_array(x, f"An operand of {self.name}") for x in operands]
        if state.trace is None and not self._has_type_rule:
            return self._user_impl(*arrays, **params)
        return self(*arrays, **params)

    def __call__(self, /, *operands: Array, **params: Any) -> Any:
        try:
            results = self.apply(operands, params)
        except Exception as error:
            hide_our_frames(error)
            raise
        return results if self.multiple_results else results[0]

    def key(self, params: Mapping[str, Any]) -> Hashable:
        """A value that is equal for parameters that mean the same."""
        items = tuple(params.items())
        return items if self.is_plain or self.runs_programs else identity_of(items)

    def result_types(
        self, types: Sequence[ArrayType], params: Mapping[str, Any]
    ) -> list[ArrayType]:
        if not self.is_plain:
            return self.listed(self.infer(*types, **params))
        key = (*types, *params.items())
        type = self._inferred.get(key)
        if type is None:
            remember(self._inferred, key, type := self.infer(*types, **params))
        return [type]

    def apply(self, operands: Sequence[Array], params: Mapping[str, Any]) -> list[Array]:
        """Run or record this primitive on our own arrays. Always returns a list."""
        trace = state.trace
        if trace is not None:
            return trace.record(self, operands, params)
        if not self.is_plain:
            return self._run(operands, params, None)
        parts, buffers = [config.shared_key, config.thread_key], []
        if params:
            parts += params.items()
        for x in operands:
            if type(x) not in CONCRETE:
                return self._run(operands, params, None)
            parts.append(x.placement)
            parts.append(x.type)
            buffers.append(x.buffer)
        operation = self._operations.get(key := tuple(parts))
        return self._run(operands, params, key) if operation is None else [operation(buffers)]

    def _run(self, given: Sequence[Array], params: Mapping[str, Any], key: Hashable) -> list[Array]:
        """Run with every check. With a `key`, leave an `Operation` for the calls that repeat it."""
        operands = list(map(require_concrete, given))
        types = self.result_types([x.type for x in operands], params)
        if self.runs_programs:
            return EAGER_RULES.get(self, self.impl)(*operands, **params)
        if ShardedArray in map(type, operands):
            return load(f"{_EAGER_CODE}:run_on_mesh")(self, *operands, **params)
        if oversized := [x for x in types if x.nbytes > sys.maxsize]:
            raise MemoryError(located(f"Cannot allocate a {oversized[0]} array."))
        device = common_device(operands, self.name)
        if not device.has_buffers_for([*(x.type for x in operands), *types]):
            run_compiled = load(f"{_EAGER_CODE}:run_compiled")
            results = run_compiled(self, operands, params, device)
        else:
            results = self._run_impl(operands, params, types, device, key)
        if config.debug_floats:
            device.entered(nans.watch)(self.name, self.pointwise, operands, results)
        return results

    def _run_impl(
        self,
        operands: list[ConcreteArray],
        params: Mapping[str, Any],
        types: list[ArrayType],
        device: Device,
        key: Hashable,
    ) -> list[Array]:
        xp = device.xp
        function = specialized(device.eager_impl(self), xp, [x.type for x in operands], params)
        if not self.has_effects:
            function = device.retry_on_oom(function)
        is_near = all(x.device.is_host or x.device is device for x in operands)
        if key and is_near and not config.debug_floats and not config.guards_uploads:
            operation = Operation(function, operands, types[0], device)
            remember(self._operations, key, device.entered(operation.run))
        if not device.is_host or config.guards_uploads:
            operands = [to_device(x, device) for x in operands]

        def compute() -> list[Array]:
            buffers = function(*[x.buffer for x in operands])
            return [
                ConcreteArray(xp.asarray(buffer, dtypes.storage(type.dtype)), type, device)
                for buffer, type in zip(self.listed(buffers), types)
            ]

        with np.errstate(all="ignore"):
            results = device.entered(compute)()
        for result in results:
            assert result.buffer.shape == result.type.shape, f"{self} broke its type rule"
        return results


@dataclass(frozen=True)
class _JvpFromTangent:
    """A JVP rule that applies the primitive, and then finds the tangent given the result."""

    primitive: Primitive
    tangent: Rule

    def __call__(self, primals: Sequence[Array], tangents: Any, /, **params: Any) -> Any:
        primitive = self.primitive
        results = primitive.apply(primals, params)
        for x in results:
            if x.type.dtype in dtypes.INEXACT:
                break
        else:
            return results, [None] * len(results)
        origin.source = origin.source and origin.source.derivative(primitive.name)
        found = self.tangent(tangents, primitive.unlisted(results), *primals, **params)
        return results, primitive.listed(found)


def tangent_rule(primitive: Primitive) -> Rule:
    """The concise `jvp` that a primitive was declared with, for a rule that has the result."""
    rule = JVP_RULES[primitive]
    assert isinstance(rule, _JvpFromTangent)
    return rule.tangent


def _missing_rule(name: str, method: str, /, *operands: Any, **params: Any) -> Any:
    problem = f"The primitive {name} lacks a rule that this call needs."
    raise NotImplementedError(located(problem, f"Set it with .{method}(...)."))


def require_concrete(x: Array) -> ConcreteArray:
    """`x` for a caller that runs outside any trace. Raises if it is a leaked tracer."""
    if isinstance(x, ConcreteArray):
        return x
    if not isinstance(x, Array):
        raise TypeError(located(f"A primitive's operand must be an Array, not {type(x).__name__}."))
    return x.concrete_value()

"""Functions with a `vmap` rule of their own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from functrace import lax
from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES
from functrace.core.program import Program
from functrace.core.tracing import Input, trace
from functrace.primitives.calls import calling
from functrace.primitives.movement import or_zeros
from functrace.primitives.operators import cast
from functrace.transforms.autodiff.jvp import Tangents, evaluate_jvp, jvp_program
from functrace.transforms.batching.interpreter import Axis, evaluate_batched
from functrace.transforms.control_flow.bodies import partial_eval_as_call, rewired
from functrace.transforms.flags import Flags, either, flagged, presence, present, spread
from functrace.transforms.staging import flatten_result, name_of, stage
from functrace.transforms.wrappers import Customized

__all__ = ["custom_vmap", "sequential_vmap"]

# rule(axis, batched, operands) -> (results, which of them are batched)
_Rule = Callable[[Axis, Flags, Sequence[Array]], tuple[Sequence[Array], Sequence[bool]]]

# Batched by its `rule` parameter in place of its body.
_call = calling("custom_vmap")


class custom_vmap(Customized):
    """A function that `vmap` maps by the rule given to `def_vmap`.

    Forward mode under `vmap` differentiates the rule. Reverse mode under `vmap` takes the
    value from the rule, and its derivative from the function.
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        super().__init__(fun)
        self._fun = fun
        self._rule: Callable[..., Any] | None = None

    def def_vmap(self, vmap_rule: Callable[..., Any]) -> Callable[..., Any]:
        """Set `vmap_rule(axis_size, in_batched, *args) -> (result, out_batched)`.

        `in_batched` and `out_batched` mirror the arguments and the result, with True for each array
        that has the mapped axis, which is the first.
        """
        self._rule = vmap_rule
        return vmap_rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, user_rule = f"the custom_vmap function `{name_of(self._fun)}`", self._rule
        if user_rule is None:
            raise AttributeError(located(f"There is no rule for {name}.", "Set it with .def_vmap."))
        if kwargs:
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if named := [key for key in bound.kwargs if key in kwargs]:
                problem = f"The rule of {name} takes arguments by position, which {named} lack."
                raise TypeError(located(problem))
            args = bound.args
        arrays, in_tree = flatten_result(list(args), f"the arguments of {name}")
        flat = lambda *inputs: self._fun(*in_tree.unflatten(inputs))
        body, captures, out_tree = stage(flat, [Input(x.type, x) for x in arrays], name)
        count = len(captures)

        def rule(
            axis: Axis, batched: Flags, operands: Sequence[Array]
        ) -> tuple[list[Array], Flags]:
            if any(batched[:count]):
                problem = f"A mapped value reaches {name} through its closure, past its rule."
                raise ValueError(located(problem, "Pass that value as an argument."))
            given = in_tree.unflatten(batched[count:]), *in_tree.unflatten(operands[count:])
            result, out_batched = user_rule(axis.size, *given)
            results, tree = flatten_result(result, f"the rule of {name}")
            flags = tuple(map(bool, trees.expand_prefix(out_batched, tree)))
            expected = [axis.added_to(t) if f else t for t, f in zip(body.output_types, flags)]
            if tree != out_tree or [x.shape for x in results] != [t.shape for t in expected]:
                found = tree.unflatten([x.type for x in results])
                problem = f"The rule of {name} returned {found}, with out_batched={out_batched}."
                one = out_tree.unflatten(body.output_types)
                raise ValueError(located(problem, f"For each slice the function returns {one}."))
            return [cast(x, t.dtype, t.weak_type) for x, t in zip(results, expected)], flags

        return out_tree.unflatten(_call(*captures, *arrays, body=body, rule=rule))


def sequential_vmap(f: Callable[..., Any]) -> custom_vmap:
    """`f`, which `vmap` maps by a loop. It serves functions that cannot be batched."""
    function = custom_vmap(f)

    @function.def_vmap
    def one_by_one(axis_size: int, in_batched: Any, *args: Any) -> tuple[Any, bool]:
        (leaves, tree), batched = trees.flatten(list(args)), trees.leaves(in_batched)

        def one(slices: list[Array]) -> Any:
            remaining = iter(slices)
            return function(
                *tree.unflatten([next(remaining) if b else x for x, b in zip(leaves, batched)])
            )

        return lax.map(one, flagged(leaves, batched)), True

    return function


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, body: Program, rule: _Rule
) -> tuple[Sequence[Array], Tangents]:
    """The tangents have a call to themselves, so that mapping them alone leaves the values be."""
    given, count = presence(tangents), len(primals)
    both, nonzero = jvp_program(body, given)
    tangent_body = rewired(both, outputs=both.outputs[len(nonzero) :]).without_effects()

    def tangent_rule(axis: Axis, batched: Flags, operands: Sequence[Array]) -> tuple[Any, Any]:
        if not any(batched[:count]):
            return evaluate_batched(tangent_body, axis, operands, batched)
        # A value and its tangent must have one shape, so both are batched if either is.
        flags = either(batched[:count], [bool(f) for f in spread(batched[count:], given)])
        inputs = axis.broadcast(operands, batched, (*flags, *flagged(flags, given)))
        found: list[bool] = []

        def mapped(*values: Array) -> Sequence[Array]:
            results, out_batched = rule(axis, flags, values)
            found.extend(out_batched)
            return results

        program, captures = trace(mapped, [x.type for x in inputs[:count]])
        directions = [*[None] * len(captures), *spread(inputs[count:], given)]
        outputs, results = evaluate_jvp(
            program.without_effects(), captures + inputs[:count], directions
        )
        filled = [or_zeros(t, x.type) for t, x in flagged(zip(results, outputs), nonzero)]
        return filled, flagged(found, nonzero)

    out_tangents = _call(*primals, *present(tangents), body=tangent_body, rule=tangent_rule)
    return _call(*primals, body=body, rule=rule), spread(out_tangents, nonzero)


JVP_RULES[_call], PARTIAL_EVAL_RULES[_call] = _jvp, partial_eval_as_call("body")
BATCH_RULES[_call] = lambda axis, batched, *operands, body, rule: rule(axis, batched, operands)

"""checkpoint (rematerialization): reverse mode recomputes a call's intermediate values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES, TRANSPOSE_RULES
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.refs import RefUses, flatten_arguments
from functrace.core.tracing import Input
from functrace.primitives.barrier import barrier
from functrace.primitives.calls import checkpoint_call
from functrace.primitives.control import cond
from functrace.primitives.movement import reshape, transpose
from functrace.transforms import staging
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.partial_eval import Halves, partial_eval
from functrace.transforms.control_flow.bodies import inline_jit_calls, rewired
from functrace.transforms.control_flow.call import linked_calls, register_call_rules
from functrace.transforms.control_flow.residuals import saving_only
from functrace.transforms.control_flow.updates import reads_few, updated_inputs, updates_behind
from functrace.transforms.flags import Flags, flagged, negated, presence, present, spread
from functrace.transforms.wrappers import transform, transform_of

# policy(primitive, *operand types, **params): whether that equation's results may be saved.
Policy = Callable[..., bool]


def _read_from_updated(program: Program) -> set[Var]:
    """The few elements that it reads from arguments which it also updates. Saving those instead of
    the argument lets a loop update that in place."""
    producers = program.producers()
    versions = {
        var
        for output, number in zip(program.outputs, updated_inputs(program))
        if number is not None
        for pair in updates_behind(output, producers)
        for var in pair
    }
    for equation in program.equations:
        if equation.primitive in (reshape, transpose) and equation.operands[0] in versions:
            versions.update(equation.results)
    return {e.results[0] for e in program.equations if reads_few(e) and e.operands[0] in versions}


def _partial_eval(equation: Equation, unknown: Flags) -> Halves:
    halves = partial_eval(inline_jit_calls(equation.params["body"]), unknown)
    if all(halves.unknown_outputs) and not halves.known.has_effects:
        return (), (equation,)
    policy = equation.params["policy"]
    saveable = {
        var
        for step in halves.known.equations
        if policy and policy(step.primitive, *(x.type for x in step.operands), **step.params)
        for var in step.results
    }
    halves = saving_only(halves, saveable | _read_from_updated(halves.known))
    operands = flagged(equation.operands, negated(unknown))
    outside: dict[Var, Atom] = dict(zip(halves.known.inputs, operands))
    saved = {var: Var(var.type) for var in halves.residuals if var not in outside}
    outside.update(saved)
    residuals = [outside[var] for var in halves.residuals]
    halves = halves._replace(known=rewired(halves.known, outputs=(*halves.known_outputs, *saved)))
    return linked_calls(equation, unknown, halves, saved.values(), residuals)


def without_barriers(linear: Program) -> Program:
    """The body of a backward loop, with checkpoints that will need no barrier: the forward pass is
    in another loop, and a barrier would hide which values are loop-invariant."""

    def relaxed(equation: Equation) -> Equation:
        if equation.primitive is cond:
            return equation._replace(params=equation.map_bodies(without_barriers))
        if equation.primitive is checkpoint_call:
            return equation._replace(params={**equation.params, "prevent_cse": False})
        return equation

    if not linear.uses(checkpoint_call):
        return linear
    return Program(linear.inputs, tuple(map(relaxed, linear.equations)), linear.outputs)


register_call_rules(checkpoint_call)
PARTIAL_EVAL_RULES[checkpoint_call] = _partial_eval


def _past_barrier(values: Tangents) -> Tangents:
    return spread(barrier(*present(values)), presence(values))


def _partial_eval_barrier(equation: Equation, unknown: Flags) -> Halves:
    def part(flags: Flags) -> Equation:
        return equation.rebound(flagged(equation.operands, flags), flagged(equation.results, flags))

    return [part(negated(unknown))], [part(unknown)]


JVP_RULES[barrier] = lambda primals, tangents: (barrier(*primals), _past_barrier(tangents))
TRANSPOSE_RULES[barrier] = lambda cotangents, *operands: _past_barrier(cotangents)
BATCH_RULES[barrier] = lambda axis, batched, *operands: (barrier(*operands), batched)
PARTIAL_EVAL_RULES[barrier] = _partial_eval_barrier


@transform
def checkpoint(
    fun: Callable[..., Any] | None = None,
    *,
    prevent_cse: bool = True,
    policy: Policy | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """`fun`, except that reverse mode saves only its arguments and computes the rest again.

    A `policy` from `checkpoint_policies` allows some intermediate values to be saved too. With
    `prevent_cse=False` the compiler may reuse the forward pass, which it cannot do across a scan.
    Arguments in `static_argnums` or `static_argnames` reach `fun` as they are, untraced.
    """
    if fun is None:
        options = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(checkpoint, prevent_cse=prevent_cse, policy=policy, **options)  # type: ignore[arg-type]
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    staging.require_arguments("checkpoint", fun, names)

    @transform_of(fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        named = (
            [i for i, x in enumerate(staging.positional_names(fun)) if x in names] if names else []
        )
        static = {*names, *named, *staging.static_arguments("static_argnums", numbers, args)}
        given = staging.by_position(args, kwargs)
        dynamic = {key: value for key, value in given.items() if key not in static}
        leaves, tree = flatten_arguments(list(dynamic.values()))
        describe = functools.partial(staging.leaf_name, fun, dynamic)
        arrays = staging.argument_arrays(leaves, describe)

        def flat(*inputs: Array) -> Any:
            values = given | dict(zip(dynamic, tree.unflatten(inputs)))
            return fun(*(values[i] for i in range(len(args))), **{k: values[k] for k in kwargs})

        name, inputs = f"checkpoint of `{staging.name_of(fun)}`", [Input(x.type, x) for x in arrays]
        refs = RefUses(has_values=True)
        body, captures, out_tree = staging.stage(flat, inputs, name, describe, refs=refs)
        params = {"body": body, "policy": policy, "prevent_cse": bool(prevent_cse)}
        return out_tree.unflatten(refs.commit(checkpoint_call(*captures, *arrays, **params)))

    return checkpointed

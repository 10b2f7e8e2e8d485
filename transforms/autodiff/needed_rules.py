"""Which backward rules of the user's run although a later one gave them no cotangent.

Such a rule need not be linear: some pass statistics out as gradients. As in JAX, it runs with zeros
if its result is used, unless it is in a body that gets no cotangent at all. The carries of a scan
always have one, and so do its operands.
"""

from typing import Any

from functrace.core.primitive import Linear
from functrace.core.program import Atom, Equation, Program, Var
from functrace.primitives.calls import checkpoint_call, compiled_call, custom_call, linear_call
from functrace.primitives.control import cond, scan
from functrace.primitives.movement import zeros
from functrace.transforms.autodiff.partial_eval import partial_eval
from functrace.transforms.flags import Flags, either, flagged, presence

# Each body gives all of the results, and takes the last of the operands.
_WITH_PLAIN_BODIES = frozenset([compiled_call, checkpoint_call, custom_call, cond, scan])


def has_rule(equation: Equation) -> bool:
    """Whether transposing it may run a backward rule of the user's."""
    bodies = equation.bodies()
    return equation.primitive is linear_call or any(body.uses(linear_call) for body in bodies)


def has_scan(equation: Equation) -> bool:
    """Whether a body of it has a scan, which gives cotangents although it gets none."""
    return any(body.uses(scan) for body in equation.bodies())


def _used_inputs(program: Program, used: Flags) -> Flags:
    def find() -> Flags:
        live: set[Atom] = set(flagged(program.outputs, used))
        for equation in reversed(program.equations):
            live.update(used_operands(equation, tuple(x in live for x in equation.results)))
        return tuple(x in live for x in program.inputs)

    return program.derive(("used inputs", used), find)


def _with_used_carries(loop: Equation, used: Flags) -> Flags:
    """The `used` results of a scan, and the carries that those depend on."""
    body, fixed, carries = (loop.params[name] for name in ("body", "fixed", "carries"))
    while True:
        read = _used_inputs(body, used)[fixed : fixed + carries]
        grown = either(read, used[:carries]) + used[carries:]
        if grown == used:
            return used
        used = grown


def used_operands(equation: Equation, used: Flags) -> list[Var]:
    """The operands that the `used` results depend on."""
    if not any(used):
        return []
    operands = list(equation.operands)
    if equation.primitive in _WITH_PLAIN_BODIES:
        initial: list[Atom] = []
        if equation.primitive is scan:
            used = _with_used_carries(equation, used)
            fixed, carries = equation.params["fixed"], equation.params["carries"]
            initial = flagged(operands[fixed : fixed + carries], used[:carries])
        read = either(*(_used_inputs(body, used) for body in equation.bodies()))
        operands = initial + flagged(operands[len(operands) - len(read) :], read)
    return [x for x in operands if isinstance(x, Var)]


def operands_with_cotangents(equation: Equation, used: Flags) -> list[Var]:
    """The operands that get zeros, if transposing it gives them nothing else."""
    return used_operands(equation, used) if equation.primitive is scan else []


def _blocking(body: Program, linear: Flags, blocked: Flags, like: Equation) -> Program:
    """`body`, with the `blocked` outputs passed through a rule that gives them no cotangent."""

    def build() -> Program:
        equations, outputs = list(body.equations), list(body.outputs)
        for n, is_linear in enumerate(partial_eval(body, linear).unknown_outputs):
            if blocked[n] and is_linear:
                result = Var(outputs[n].type)
                params = {"known": 0, "backward": lambda *_: [None], "types": (result.type,)}
                equations.append(
                    Equation(linear_call, (outputs[n],), (result,), params, like.source)
                )
                outputs[n] = result
        return Program(body.inputs, tuple(equations), tuple(outputs))

    return body.derive(("blocking", linear, blocked), build)


def reaching_rules(
    equation: Equation, operands: list[Any], cotangents: list[Any], needed: Flags
) -> tuple[Equation, list[Any]]:
    """An equation and cotangents whose transpose also runs the rules in its bodies that lead to
    `needed` results. Plain zeros would do more: times an infinite derivative, they give NaN."""
    missing = tuple(flag and x is None for flag, x in zip(needed, cotangents))
    if not any(missing) or equation.primitive not in _WITH_PLAIN_BODIES:
        return equation, cotangents
    linear = [isinstance(x, Linear) for x in operands[int(equation.primitive is cond) :]]
    carries = 0
    if equation.primitive is scan:
        fixed, carries = equation.params["fixed"], equation.params["carries"]
        linear[fixed : fixed + carries] = [True] * carries
        missing = _with_used_carries(equation, missing)
    if not any(presence(cotangents)) and not any(missing[:carries]):
        return equation, cotangents
    given = zip(cotangents, equation.results, missing)
    filled = [zeros(var.type) if flag and x is None else x for x, var, flag in given]
    blocked = (False,) * carries + missing[carries:]
    params = equation.map_bodies(lambda body: _blocking(body, tuple(linear), blocked, equation))
    return equation._replace(params=params), filled

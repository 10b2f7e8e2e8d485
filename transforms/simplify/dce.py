"""Dead code elimination that reaches into loops and branches, and drops their unused operands."""

from functrace.core.program import Atom, Equation, Program
from functrace.primitives.control import cond, loop_operands, scan, while_
from functrace.transforms.flags import Flags, either, flagged


def pruned(program: Program, used: Flags) -> tuple[Program, Flags]:
    """The program with only the `used` outputs, and which of its inputs it still reads."""

    def build() -> tuple[Program, Flags]:
        outputs = tuple(flagged(program.outputs, used))
        live: set[Atom] = set(outputs)
        kept = []
        for equation in reversed(program.equations):
            if not live.isdisjoint(equation.results) or equation.has_effects:
                if equation.primitive in (cond, scan, while_):
                    prune = _prune_cond if equation.primitive is cond else _prune_loop
                    equation = prune(equation, tuple(var in live for var in equation.results))
                kept.append(equation)
                live.update(equation.operands)
        result = Program(program.inputs, tuple(kept[::-1]), outputs)
        return result, tuple(var in live for var in program.inputs)

    return program.derive(("pruned", used), build)


def _with_inputs(program: Program, kept: Flags) -> Program:
    return Program(tuple(flagged(program.inputs, kept)), program.equations, program.outputs)


def _prune_cond(equation: Equation, wanted: Flags) -> Equation:
    branches, patterns = zip(*(pruned(branch, wanted) for branch in equation.params["branches"]))
    read = either(*patterns)
    branches = tuple(_with_inputs(branch, read) for branch in branches)
    operands = flagged(equation.operands, (True, *read))
    return equation.rebound(operands, flagged(equation.results, wanted), branches=branches)


def _prune_loop(equation: Equation, wanted: Flags) -> Equation:
    params = dict(equation.params)
    count = params.get("carries", len(wanted))
    tested: Flags = (False,) * len(equation.operands)
    if "test" in params:
        params["test"], tested = pruned(params["test"], (True,))
    while True:  # a carry is needed if anything needed reads it
        body, read = pruned(params["body"], wanted)
        fixed, carries, slices = loop_operands(either(read, tested), params["fixed"], count)
        needed = either(carries, wanted[:count])
        if needed == wanted[:count]:
            break
        wanted = needed + wanted[count:]
    kept = (*fixed, *needed, *slices)
    params |= {"body": _with_inputs(body, kept), "fixed": sum(fixed)}
    if "test" in params:
        params["test"] = _with_inputs(params["test"], kept)
    else:
        params["carries"] = sum(needed)
    operands = flagged(equation.operands, kept)
    return equation.rebound(operands, flagged(equation.results, wanted), **params)

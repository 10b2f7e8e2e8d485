"""Warning of a loop that draws the same random numbers at every step.

A hash is suspect if its key comes from outside the step, and nothing that it reads changes. It is
cleared if anything computed from it may be the means to a different draw at each step, as in
`split(key, n)[i]`, `permutation(key, n)[i]` and `fold_in(split(key)[0], i)`.
"""

from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.errors import KeyReuseWarning, Source, module_called_by_user, warn
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.settings import config
from functrace.primitives.callback import callback
from functrace.primitives.control import cond
from functrace.primitives.indexed import gather
from functrace.primitives.pointwise import cloned, select, threefry

_KEY_TYPES = dtypes.KEYS | {dtypes.uint32}
_reported: set[Source] = set()


def _has_fixed_hash(step: Program, varying: Sequence[Var]) -> bool:
    """A quick test, which spares most loops the full one."""
    if threefry not in [equation.primitive for equation in step.equations]:
        return False
    changing = set(varying)
    for equation in step.equations:
        for x in equation.operands:
            if type(x) is Var and x in changing:
                changing.update(equation.results)
                break
        else:
            if equation.primitive is threefry:
                return True
    return False


def _may_pick(equation: Equation, changing: set[Atom], hashes: dict[Atom, int]) -> bool:
    """Whether an equation with a changing operand may use other parts of the rest at each step."""
    primitive, operands = equation.primitive, equation.operands
    if primitive is gather:
        return operands[0] in hashes and not changing.isdisjoint(operands[1:])
    inside = (body.uses(p) for body in equation.bodies() for p in (gather, select, threefry))
    return primitive in (threefry, callback, cond) or any(inside)


def _repeated_draw(step: Program, varying: Sequence[Var]) -> Source | None:
    changing: set[Atom] = set(varying)
    keyed: set[Atom] = {x for x in step.inputs if x.type.dtype in _KEY_TYPES}
    suspects: list[Source] = []
    hashes: dict[Atom, int] = {}  # the suspects that a value is computed from, one bit for each
    # Changing conditions that are not random, and what is made of those alone.
    masks: set[Atom] = {x for x in varying if x.type.dtype == dtypes.bool_}
    cleared = used = 0
    for equation in step.equations:
        primitive, operands, results = equation.primitive, equation.operands, equation.results
        bits = 0
        for x in operands:
            if type(x) is Var:
                bits |= hashes.get(x, 0)
            elif x.type.dtype in dtypes.KEYS:
                keyed.add(x)
        if primitive is cloned:
            cleared |= bits
        elif equation.has_effects:
            changing.update(results)
            used |= bits
        elif not changing.isdisjoint(operands):
            changing.update(results)
            if not bits:
                if all(type(x) is not Var or x in masks for x in operands):
                    masks.update(results)
                masks.update(x for x in results if x.type.dtype == dtypes.bool_)
            elif not masks.isdisjoint(operands) or _may_pick(equation, changing, hashes):
                cleared |= bits
        elif not keyed.isdisjoint(operands):
            keyed.update(results)
            if primitive is threefry and operands[0] in keyed:
                bits |= 1 << len(suspects)
                suspects.append(equation.source)
        if bits:
            hashes.update(dict.fromkeys(results, bits))
    for x in step.outputs:
        if x.type.dtype not in _KEY_TYPES:  # a key that is only handed on is not yet a draw
            used |= hashes.get(x, 0)
    return next((line for n, line in enumerate(suspects) if (used & ~cleared) >> n & 1), None)


def watch_draws(construct: str, step: Program, fixed: int) -> None:
    """Look over the body of a loop, whose first `fixed` inputs are the same at every step."""
    if not config.warn_key_reuse or not _has_fixed_hash(step, step.inputs[fixed:]):
        return
    # A library's loop, such as a line search, may well repeat the user's function on purpose.
    if module_called_by_user() != "functrace.lax._control_flow":
        return
    line = _repeated_draw(step, step.inputs[fixed:])
    if line is not None and line not in _reported:
        _reported.add(line)
        warn(
            KeyReuseWarning,
            f"Every step of this {construct} draws the same numbers, as its key never changes.",
            f"The key is used at {line}",
            "Use random.fold_in(key, step), or carry the key and split it at each step.",
            "If the same numbers are meant, write random.clone(key) there.",
            'To silence this: config.update("warn_key_reuse", False).',
        )

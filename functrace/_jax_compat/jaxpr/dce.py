"""Dead-code elimination on jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace._jax_compat.jaxpr import call_primitives as calls
from functrace._jax_compat.jaxpr.ir import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from functrace.transforms.flags import flagged

Used = Sequence[bool]
Pruned = tuple[list[bool], JaxprEqn | None]
# rule(used outputs, equation) -> (used operands, the equation on just those, or None)
dce_rules: dict[Any, Callable[[Used, JaxprEqn], Pruned]] = {}


def _each(flags: bool | Used, items: Sequence[Any]) -> list[bool]:
    flags = [flags] * len(items) if isinstance(flags, bool) else list(flags)
    if len(flags) != len(items):
        raise ValueError(f"Expected {len(items)} flags, but got {len(flags)}.")
    return flags


def dce_jaxpr(
    jaxpr: Jaxpr, used_outputs: bool | Used, instantiate: bool | Used = False
) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr with only the used outputs and what they need, and which arguments it still has.

    The arguments that `instantiate` flags stay, as do all the constants.
    """
    outvars = flagged(jaxpr.outvars, _each(used_outputs, jaxpr.outvars))
    live, eqns = {x for x in outvars if isinstance(x, Var)}, []
    for eqn in reversed(jaxpr.eqns):
        used = [var in live for var in eqn.outvars]
        if any(used) or eqn.effects:
            rule = dce_rules.get(eqn.primitive)
            if kept := rule(used, eqn)[1] if rule else eqn:
                eqns.append(kept)
                live.update(x for x in kept.invars if isinstance(x, Var))
    stay = [
        var in live or flag for var, flag in zip(jaxpr.invars, _each(instantiate, jaxpr.invars))
    ]
    return jaxpr.replace(invars=flagged(jaxpr.invars, stay), outvars=outvars, eqns=eqns[::-1]), stay


def dce_jaxpr_consts(
    jaxpr: Jaxpr, used_outputs: Used, instantiate: bool | Used = False
) -> tuple[Jaxpr, list[bool], list[bool]]:
    """The same, but unused constants go too. Also gives which of those stay."""
    count, forced = len(jaxpr.constvars), _each(instantiate, jaxpr.invars)
    flat = jaxpr.replace(constvars=[], invars=jaxpr.constvars + jaxpr.invars)
    pruned, stay = dce_jaxpr(flat, used_outputs, [False] * count + forced)
    kept = sum(stay[:count])
    pruned = pruned.replace(constvars=pruned.invars[:kept], invars=pruned.invars[kept:])
    return pruned, stay[:count], stay[count:]


def _pruned(body: Any, used: Used, instantiate: bool | Used = False) -> tuple[Any, list[bool]]:
    if isinstance(body, Jaxpr):
        return dce_jaxpr(body, used, instantiate)
    jaxpr, stay = dce_jaxpr(body.jaxpr, used, instantiate)
    return ClosedJaxpr(jaxpr, body.consts), stay


def _narrowed(eqn: JaxprEqn, operands: list[bool], results: Used, **params: Any) -> Pruned:
    invars, outvars = flagged(eqn.invars, operands), flagged(eqn.outvars, results)
    return operands, eqn.replace(invars=invars, outvars=outvars, params=eqn.params | params)


def dce_call(used: Used, eqn: JaxprEqn) -> Pruned:
    """The rule for a primitive that means its one jaxpr."""
    name = "call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"
    body, stay = _pruned(eqn.params[name], used)
    return _narrowed(eqn, stay, used, **{name: body})


def _dce_cond(used: Used, eqn: JaxprEqn) -> Pruned:
    branches = eqn.params["branches"]
    stay = list(map(any, zip(*(_pruned(branch, used)[1] for branch in branches))))
    branches = tuple(_pruned(branch, used, stay)[0] for branch in branches)
    return _narrowed(eqn, [True, *stay], used, branches=branches)


def _dce_scan(used: Used, eqn: JaxprEqn) -> Pruned:
    start, count = eqn.params["num_consts"], eqn.params["num_carry"]
    carried, emitted = list(used[:count]), list(used[count:])
    while True:  # a carry is needed if a needed one reads it
        forced = [False] * start + carried + [False] * (len(eqn.invars) - start - count)
        body, stay = _pruned(eqn.params["jaxpr"], carried + emitted, forced)
        if stay[start : start + count] == carried:
            counts = {"num_consts": sum(stay[:start]), "num_carry": sum(carried)}
            return _narrowed(eqn, stay, carried + emitted, jaxpr=body, **counts)
        carried = stay[start : start + count]


dce_rules |= dict.fromkeys(
    [calls.jit_p, calls.remat_p, calls.call_p, calls.closed_call_p], dce_call
)
dce_rules |= {calls.cond_p: _dce_cond, calls.scan_p: _dce_scan}

"""The table reaches every primitive, and its checks notice a wrong rule."""

import importlib
import pkgutil

import numpy as np
import pytest

import functrace as ft
import functrace.primitives
from functrace.core.primitive import Primitive, tangent_rule
from functrace.primitives import elementary
from tests.ops import checks
from tests.ops.selection import table_rows
from tests.ops.spec import OpSpec

# These mean nothing without a named axis, a checkpoint or a callback, and are tested with those.
TESTED_ELSEWHERE = (
    "axis_index",
    "callback",
    "collective",
    "correction",
    "labelled",
    "pvary",
    "pvary_as",
)
TESTED_ELSEWHERE += ("join_words", "key_word", "runs_on")  # with rbg keys, and with devices


def declared_primitives():
    """Those that compute. The ones that run programs or need a named axis have their own tests."""
    for module in pkgutil.iter_modules(functrace.primitives.__path__, "functrace.primitives."):
        if module.name.endswith(".collectives"):
            continue
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Primitive) and not value.runs_programs and not value.has_effects:
                yield value


def primitives_in(program):
    for equation in program.equations:
        yield equation.primitive
        for body in equation.bodies():
            yield from primitives_in(body)


def test_every_primitive_is_reached_by_a_row(pytestconfig):
    if pytestconfig.getoption("table"):
        pytest.skip("needs every table")
    missing = {p for p in declared_primitives() if p.name not in TESTED_ELSEWHERE}
    for row in sorted(table_rows(pytestconfig), key=lambda row: not row.full):
        if not missing:
            break
        case = checks.first_case(row.spec)
        with checks.precision_of(case.dtype):
            for job in checks.plain_jobs([case]) + checks.gradient_jobs(case):
                missing -= set(primitives_in(ft.make_jaxpr(job.function)(*job.values)))
    assert not missing


BROKEN_RULES = {
    "impl": (lambda xp, x: xp.sin(x) * 1.0001, checks.check_values),
    "jvp": (lambda t, out, x: t[0] * out, lambda spec: checks.check_derivatives(spec, False)),
    "batch": (lambda batched, x: x, lambda spec: checks.check_vmap(spec, False)),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_a_wrong_rule_is_noticed(rule):
    wrong, check = BROKEN_RULES[rule]
    row = lambda primitive: OpSpec("sin", primitive, np.sin, lambda make: [(make(3, 5),)])
    right = {"impl": elementary.sin.impl, "jvp": tangent_rule(elementary.sin)}
    right["batch"] = lambda batched, x: elementary.sin(x)
    check(row(Primitive("sin", elementary.sin.infer, pointwise=True, **right)))
    with pytest.raises(AssertionError):
        check(row(Primitive("sin", elementary.sin.infer, pointwise=True, **{**right, rule: wrong})))

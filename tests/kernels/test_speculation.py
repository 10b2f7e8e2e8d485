"""Speculative plans, on the default device, against Python loops."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, errors, lax
from functrace.kernels.backend import backend_for
from functrace.kernels.ir import plan as ir
from functrace.kernels.runtime.speculation import SpeculativeCode, can_speculate, speculative_plan


def speculating(function, *args):
    """The compiled function, made to speculate even where a device would not."""
    compiled = ft.jit(function).lower(*args).compile()
    executable = compiled.executable
    plan, backend = executable.plan, backend_for(executable.device)
    assert can_speculate(plan)
    quick = speculative_plan(plan, backend.target())
    ir_steps = ir.all_steps(quick.steps)
    assert not any(isinstance(step, ir.HostCall) for step in ir_steps)
    executable.code = SpeculativeCode(plan, backend, executable.device)
    return compiled


def test_a_failed_check_raises_and_ends_the_loops_that_it_guarded():
    def steps_down(x, by):
        def outer(state):
            debug.check(by > 0, "by is {}", by)
            last = lax.while_loop(lambda y: y > 0, lambda y: y - by, state[0])
            return last, state[1] + 1

        return lax.while_loop(lambda state: (state[1] < 3) | (by <= 0), outer, (x, 0))

    run = speculating(steps_down, 7, 2)
    for _ in range(2):
        assert list(map(int, run(7, 2))) == [-1, 3]
        with pytest.raises(errors.CheckError, match="by is 0"):
            run(7, 0)


def test_a_rare_callback_gives_its_value_once_for_each_time_that_it_is_reached():
    seen = []

    def rare(x):
        return ft.experimental.io_callback(lambda x: seen.append(int(x)) or 100 * x, x, x)

    def total(xs):
        step = lambda sum, x: (sum + lax.switch(x, [jnp.negative, rare, jnp.square], x), sum)
        return lax.scan(step, 0, xs)

    run = speculating(total, np.zeros(4, np.int32))
    for xs in [2, 0, 3, 2], [2, 1, 3, 1], [2, 0, 3, 2]:
        seen.clear()
        sums = np.cumsum([0, *(100 if x == 1 else x * x for x in xs)]).tolist()
        last, earlier = run(np.array(xs, np.int32))
        assert ([*earlier.tolist(), int(last)], seen) == (sums, [1] * xs.count(1))


def test_a_call_that_always_happens_rules_it_out():
    def loud(x):
        step = lambda _, x: debug.print("{}", x) or debug.check(x > 0) or x + 1
        return lax.fori_loop(0, 3, step, x)

    assert not can_speculate(ft.jit(loud).lower(1).compile().executable.plan)

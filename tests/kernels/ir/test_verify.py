"""The verifier accepts sound kernels and plans, and names the rule that a planted fault breaks."""

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.dtypes import bool_, float16, float32, float64, int32
from functrace.kernels import bufferize
from functrace.kernels.ir.loop import Carry, Kernel, Loop, Slot, Store
from functrace.kernels.ir.plan import Buffer, Launch, Plan, Repeat
from functrace.kernels.ir.scalar import Graph, Node, Op
from functrace.kernels.ir.verify import verify_kernel, verify_plan

graph = Graph()
i, j, t = graph.variable(0, (), 8), graph.variable(1, (), 8), graph.variable(1, (0,), 3)
x, y = graph.load(0, float32, 8, i), graph.load(0, float32, 8, j)
total, zero = graph.reduce(Op.ADD, j, y), graph.const(0, float32)
state, result = graph.node(Node, Op.STATE, float32), graph.node(Node, Op.RESULT, float32)
carry = Carry(state, zero, zero, result)
SLOTS = Slot(float32, 8, written=False), Slot(float32, 8, written=True)


def kernel(*statements, outer=(), chunks=0):
    return Kernel(SLOTS, [i], [outer, statements], chunks)


def raw(op, dtype, *operands):
    return graph.node(Node, op, dtype, operands)


COPY = kernel(x, Store(1, i, x))
FAULTS = [
    ("defined before use", kernel(-x, x)),
    ("defined before use", kernel(outer=[x])),
    ("defined before use", kernel(Loop(j, [y]), Store(1, i, y))),
    ("defined before use", kernel(Loop(j, [y, -total], [total]))),
    ("defined before use", kernel(Loop(j, [], [total]))),
    ("defined before use", kernel(Loop(t, [], (), [carry], True), -state)),
    ("defined before use", kernel(Loop(t, [], (), [carry._replace(next=x)], True))),
    ("number and types", kernel(x, raw(Op.ADD, float32, x))),
    ("number and types", kernel(x, raw(Op.ADD, float32, x, i))),
    ("number and types", kernel(x, raw(Op.SHL, float32, x, x))),
    ("number and types", kernel(x, raw(Op.LT, float32, x, x))),
    ("number and types", kernel(x, raw(Op.SELECT, float32, x, x, x))),
    ("number and types", kernel(x, raw(Op.CONVERT, bool_, x))),
    ("number and types", kernel(raw(Op.CONVERT, float16, i))),
    ("number and types", kernel(x, raw(Op.BITCAST, float64, x))),
    ("number and types", kernel(zero)),
    ("names a slot", kernel(Store(2, i, zero))),
    ("used as declared", kernel(Store(0, i, zero))),
    ("used as declared", kernel(graph.load(1, float32, 8, i))),
    ("its slot's type", kernel(graph.load(0, int32, 8, i))),
    ("in bounds", kernel(i + 1, graph.load(0, float32, 9, i + 1))),
    ("in bounds", kernel(i - 1, Store(1, i - 1, zero))),
    ("in bounds", kernel(Loop(j, [Store(1, j, zero, Op.ADD, partial=True)]), chunks=2)),
    ("in chunks", kernel(Loop(j, [Store(1, j, zero, Op.ADD, partial=True)]))),
    ("ignores the grid", kernel(Store(1, i, zero, Op.ADD, partial=True), chunks=1)),
    ("last level", kernel(outer=[Loop(j, [Store(1, j, zero)])])),
    ("starts a level", Kernel(SLOTS, [i], [[]])),
    ("different variables", kernel(Loop(i, []))),
    ("its loop's variable", kernel(Loop(j, [y, Loop(t, [], [total])]))),
    ("has carries", kernel(Loop(t, [], (), [carry]))),
    ("carries a flag", kernel(Loop(t, [], (), [carry], True, is_while=True))),
    ("keeps its type", kernel(Loop(t, [], (), [carry._replace(next=t)], True))),
    ("has no stores", kernel(Loop(t, [Loop(j, [Store(1, j, zero)])], sequential=True))),
]


def test_sound_kernels_pass():
    shifted = graph.load(0, float32, 8, i + 1)
    verify_kernel(kernel(*shifted.operands, shifted, Store(1, i, shifted)))
    verify_kernel(kernel(Store(1, i, total), outer=[Loop(j, [y], [total])]))
    verify_kernel(kernel(Loop(t, [-state], (), [carry._replace(next=-state)], True), -result))


@pytest.mark.parametrize(("rule", "faulty"), FAULTS, ids=[rule for rule, _ in FAULTS])
def test_a_faulty_kernel_is_caught(rule, faulty):
    with pytest.raises(AssertionError, match=rule):
        verify_kernel(faulty)


def test_faulty_memory_is_caught():
    def verify(*steps):
        verify_plan(Plan(steps, [], [], [], {}, 512))

    given, counter, a, b = Buffer(32, 0), Buffer(8, None, 256), Buffer(32), Buffer(32)
    uses = [Launch(COPY, pair) for pair in ([given, a], [a, given], [given, b], [b, given])]
    verify(*uses)
    verify(Repeat(2, counter, uses))
    for rule, steps in [
        ("do not overlap", [uses[0], uses[2], uses[1]]),
        ("do not overlap", [uses[0], Repeat(2, counter, uses[1:])]),  # the next iteration reads a
        ("holds its slot", [Launch(COPY, [given, Buffer(31)])]),
        ("holds its buffers", [Launch(COPY, [given, Buffer(32, None, 500)])]),
    ]:
        with pytest.raises(AssertionError, match=rule):
            verify(*steps)


def test_the_pipeline_verifies_its_plans(monkeypatch):
    monkeypatch.setattr(bufferize._PlanState, "lay_out_scratch", lambda _: 1 << 20)  # all at 0
    with ft.config.override("cache_dir", None), pytest.raises(AssertionError, match="overlap"):
        ft.jit(lambda a: a @ a @ a @ a)(jnp.ones((64, 64)))

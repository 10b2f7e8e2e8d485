"""Long sequences that kernels would repeat, as calls to one copy: maths functions in a kernel that
has many, and the shuffles that finish the reductions of several rows.

The loop IR keeps the expansions, so the schedule and the results are those of inlined code.
"""

import functools
from collections.abc import Sequence

from functrace.core.dtypes import BOOL, DType, uint8
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, type_name
from functrace.kernels.backends.cpu.llvm.instructions import element_of, expanded
from functrace.kernels.backends.cpu.simd.values import ValueEmitter, VectorLoop
from functrace.kernels.ir.loop import Kernel, Loop, Store, walk
from functrace.kernels.ir.scalar import Node, Op, Reduce
from functrace.kernels.lowering import math, rare_math

_FUNCTIONS = math.FUNCTIONS | rare_math.FUNCTIONS
# Expansions in one kernel. Calls slow a chain of them by a twentieth, but a sequential loop by a
# quarter, as its carries must leave their registers.
_MAX_INLINED, _MAX_INLINED_WITH_CARRIES = 48, 256

Calls = dict[Node, tuple[str, Sequence[Node]]]  # as `Graph.expansions`


def outlined(kernel: Kernel) -> tuple[Calls, set[Node]]:
    """The statements to compute by calls, and those that only their expansions would need."""
    statements = list(walk(kernel.statements))
    nodes = {s for s in statements if isinstance(s, Node)}
    expansions = next(iter(nodes)).graph.expansions if nodes else {}
    calls = {
        result: (name, arguments)
        for result, (name, arguments) in expansions.items()
        if len(arguments) == 1 and (name, result.dtype) in _FUNCTIONS
        if result in nodes and arguments[0] in nodes
    }
    has_carries = any(isinstance(s, Loop) and s.sequential for s in statements)
    if len(calls) <= (_MAX_INLINED_WITH_CARRIES if has_carries else _MAX_INLINED):
        return {}, set()
    pending: list[Node] = []
    for s in statements:
        if isinstance(s, Store):
            pending += s.operands
        elif isinstance(s, Loop):
            pending += [x for node in s.reductions for x in node.operands]
            pending += [x for carry in s.carries for x in (carry.initial, carry.next)]
    needed: set[Node] = set()
    while pending:
        if (node := pending.pop()) in nodes and node not in needed:
            needed.add(node)
            pending += calls[node][1] if node in calls else node.operands
    return {node: call for node, call in calls.items() if node in needed}, nodes - needed


@functools.cache
def _maths_routine(name: str, dtype: DType, lanes: int) -> Function:
    x = Value("%a0", element_of(dtype), lanes)
    f = Function(f"outlined_{name}_{dtype}_{lanes}", [x.type], f"internal {x.type}")
    f.do(f"ret {expanded(f, _FUNCTIONS[name, dtype], dtype, x)}")
    return f


def call_maths(f: Function, name: str, dtype: DType, x: Value) -> Value:
    return _call(f, _maths_routine(name, dtype, x.lanes), x, x)


@functools.cache
def _totals_routine(op: Op, dtype: DType, length: int, lanes: int, active: int) -> Function:
    name = f"outlined_totals_{op}_{dtype}_{length}_{lanes}_{active}"
    f = Function(name, ["ptr"], f"internal {type_name(element_of(dtype), lanes)}")
    rows = (
        f.at(f.arguments[0], element_of(dtype), min(k, active - 1) * length) for k in range(lanes)
    )
    vectors = [f.load(row, element_of(dtype), length) for row in rows]
    f.do(f"ret {ValueEmitter(f).each_horizontal(op, dtype, vectors)}")
    return f


def call_totals(f: Function, node: Reduce, rows: Value, length: int, outer: VectorLoop) -> Value:
    """Reduce each of the vectors of `length` that lie at `rows` to a lane of the result."""
    stored = uint8 if node.dtype in BOOL else node.dtype
    routine = _totals_routine(node.combine, stored, length, outer.lanes, outer.active)
    totals = _call(f, routine, rows, Value("", element_of(stored), outer.lanes))
    return f.cast("trunc", totals, "i1") if node.dtype in BOOL else totals


def _call(f: Function, routine: Function, argument: Value, returns: Value) -> Value:
    """Each module gets a definition of its own, in the place of a declaration."""
    result = f.call(routine.name, argument, returns=returns)
    f.declarations |= {**routine.declarations, routine.name: routine.text()}
    return result

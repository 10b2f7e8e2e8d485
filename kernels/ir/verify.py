"""The verifier of the loop IR and of plans. It runs under the setting `check_programs`."""

from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, HALF
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, stores_in, walk
from functrace.kernels.ir.plan import Branch, Buffer, Plan, Step, bodies_of, buffers_of
from functrace.kernels.ir.scalar import COMPARISONS, INDEX, Call, Const, Load, Node, Op

# For each operation on operands of one type: their number, and their NumPy kinds.
_SIGNATURES = {
    **dict.fromkeys([Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.LT, Op.LE], (2, "iuf")),
    **dict.fromkeys([Op.SQRT, Op.ABS, Op.FLOOR, Op.CEIL, Op.ROUND], (1, "f")),
    **dict.fromkeys([Op.QUOT, Op.REM, Op.SHL, Op.SHR], (2, "iu")),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], (2, "iub")),
    **{Op.EQ: (2, "iufb"), Op.NE: (2, "iufb"), Op.DIV: (2, "f"), Op.FMA: (3, "f")},
    **{Op.NEG: (1, "iuf"), Op.NOT: (1, "iub")},
}


def _require(holds: object, rule: str, where: object = "") -> None:
    if not holds:
        raise AssertionError(f"The compiler broke a rule of its IR: {rule}. {where}")


def _is_well_typed(node: Node) -> bool:
    dtype, types = node.dtype, [x.dtype for x in node.operands]
    if isinstance(node, Load):
        return types in ([INDEX], [INDEX, dtypes.bool_]) and node.index is node.operands[0]
    if node.op == Op.BITCAST:
        return [x.itemsize for x in types] == [dtype.itemsize]
    if node.op == Op.CONVERT:
        halves_widen = dtypes.float32 in (dtype, *types) or HALF.isdisjoint((dtype, *types))
        return len(types) == 1 and dtype not in BOOL and halves_widen
    if node.op in (Op.SELECT, Op.PATCH):
        return types == [dtypes.bool_, *[dtype] * (2 if node.op == Op.SELECT else len(types) - 1)]
    count, kinds = _SIGNATURES.get(node.op, (len(types), "f" if isinstance(node, Call) else ""))
    if not types or types != types[:1] * count or types[0].kind not in kinds or types[0] in HALF:
        return False
    return dtype == (dtypes.bool_ if node.op in COMPARISONS else types[0])


def _check_access(kernel: Kernel, access: Load | Store) -> None:
    _require(0 <= access.slot < len(kernel.slots), "an access names a slot", access)
    (dtype, size, written), index = kernel.slots[access.slot], access.index
    _require(written == isinstance(access, Store), "a slot is used as declared", access)
    value = access.value if isinstance(access, Store) else access
    _require((value.dtype, index.dtype) == (dtype, INDEX), "an access has its slot's type", access)
    if isinstance(access, Store) and access.partial:
        _require(access.combine and kernel.chunks, "a partial store combines, in chunks", access)
        _require(index.free.isdisjoint(kernel.grid), "a partial index ignores the grid", access)
        size //= kernel.chunks
    is_masked = access.mask if isinstance(access, Store) else access.operands[1:]
    # The range of a sum of quotients and remainders may be far wider than its values.
    if not (is_masked or any(x.op in (Op.QUOT, Op.REM) for x, _ in index.affine.terms)):
        _require(index.low >= 0 and index.high < size, "an unmasked index is in bounds", access)


def _check_uses(nodes: Sequence[Node], defined: set[Node]) -> None:
    for node in nodes:
        _require(node in defined or isinstance(node, Const), "a value is defined before use", node)


def _check_loop(kernel: Kernel, loop: Loop, defined: set[Node]) -> None:
    variable, carries = loop.variable, loop.carries
    _require(variable not in defined, "nested loops have different variables", variable)
    _require(loop.sequential or not carries, "only a sequential loop has carries", variable)
    has_flag = carries and carries[0].state.dtype in BOOL
    _require(has_flag or not loop.is_while, "a while loop carries a flag", variable)
    for inner in walk(loop.body) if loop.sequential else ():
        if isinstance(inner, Loop):
            _require(
                not stores_in(inner.body), "a loop in a sequential one has no stores", variable
            )
    _check_uses([carry.initial for carry in carries], defined)
    inside = _check(kernel, loop.body, defined | {variable, *(c.state for c in carries)})
    for carry in carries:
        _check_uses([carry.next], inside)
        _require(len({x.dtype for x in carry}) == 1, "a carry keeps its type", carry)
    for node in loop.reductions:
        _check_uses(node.operands, inside)
        _require(node.variable is variable, "a reduction runs over its loop's variable", node)
    defined.update(loop.reductions, (carry.result for carry in carries))


def _check(kernel: Kernel, statements: Sequence[Statement], defined: set[Node]) -> set[Node]:
    """Check one scope, and add to `defined` what it defines."""
    for s in statements:
        if isinstance(s, Loop):
            _check_loop(kernel, s, defined)
            continue
        _check_uses(s.operands, defined)
        if isinstance(s, (Load, Store)):
            _check_access(kernel, s)
        if isinstance(s, Node):
            _require(_is_well_typed(s), "an operation has operands of its number and types", s)
            defined.add(s)
    return defined


def verify_kernel(kernel: Kernel) -> None:
    """Raise an `AssertionError` that names the rule which the kernel breaks, if any."""
    _require(len(kernel.levels) == len(kernel.grid) + 1, "each grid variable starts a level")
    _require(not any(map(stores_in, kernel.levels[:-1])), "all stores are in the last level")
    defined: set[Node] = set()
    for depth, level in enumerate(kernel.levels):
        _check(kernel, level, defined).update(kernel.grid[depth : depth + 1])


def _extend_live_ranges(steps: Sequence[Step], ranges: dict[Buffer, list[int]], time: int) -> int:
    """What a loop takes from outside is live to its end. Returns the time after the steps."""
    for step in steps:
        start = time = time + 1
        for buffer in buffers_of(step):
            ranges.setdefault(buffer, [time, time])[1] = time
        for body in bodies_of(step):
            time = _extend_live_ranges(body, ranges, time)
        for span in ranges.values() if time > start and not isinstance(step, Branch) else ():
            span[1] = time if span[0] <= start <= span[1] else span[1]
    return time


def verify_plan(plan: Plan) -> None:
    """As `verify_kernel`, for all of a plan's kernels and for the memory that its steps use."""
    for kernel in set(plan.kernels):
        verify_kernel(kernel)
    for step in plan.launches:
        for slot, b in zip(step.kernel.slots, step.buffers, strict=True):
            _require(slot.size * slot.dtype.itemsize <= b.size, "a buffer holds its slot", b)
    ranges: dict[Buffer, list[int]] = {}
    _extend_live_ranges(plan.steps, ranges, 0)
    live: list[Buffer] = []
    for b in (b for b in ranges if b.entry is None and b.size):  # in order of first use
        _require(b.offset + b.size <= plan.scratch_size, "scratch memory holds its buffers", b)
        live = [other for other in live if ranges[other][1] >= ranges[b][0]]
        _require(not any(map(b.overlaps, live)), "live buffers do not overlap", b)
        live.append(b)

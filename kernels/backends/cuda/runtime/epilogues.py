"""Epilogue fusion: a small matmul and the pointwise launch that reads it become one kernel."""

import math
from collections import Counter
from collections.abc import Sequence

from functrace.core.errors import user_source
from functrace.core.types import row_major_strides
from functrace.kernels.backends.cuda.library.matmul import Epilogue, SmallMatmul, is_small
from functrace.kernels.backends.cuda.runtime.launch_order import (
    conflicts_among,
    overwritten_slots,
    settled_among,
)
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.loop import Kernel, Loop, work_of
from functrace.kernels.ir.plan import Buffer, Step
from functrace.kernels.ir.scalar import Load, stride

_MAX_WORK = 128  # for one element; a matmul may have fewer threads than such work deserves


def _reads_each_at_its_point(kernel: Kernel, slot: int) -> bool:
    """Whether the kernel is pointwise work on the elements of this slot."""
    extents, statements = [variable.extent for variable in kernel.grid], kernel.statements
    if kernel.chunks or kernel.has_write_conflicts or any(isinstance(s, Loop) for s in statements):
        return False
    if math.prod(extents) != kernel.slots[slot].size or work_of(statements) > _MAX_WORK:
        return False
    strides = row_major_strides(extents)
    return all(
        len(s.operands) == 1
        and s.index.free == frozenset(kernel.grid)
        and [stride(s.index, variable) for variable in kernel.grid] == strides
        for s in statements
        if isinstance(s, Load) and s.slot == slot
    )


def _is_epilogue(step: ir.Launch, matmul: ir.Matmul) -> bool:
    """Whether `step` can run on each tile of the matmul while others are being computed."""
    a, b, out = matmul.buffers
    used = list(ir.uses(step))
    readers = [slot for slot, (buffer, writes) in enumerate(used) if buffer is out and not writes]
    return (
        len(readers) == 1
        and step.kernel.slots[readers[0]][:2] == (matmul.dtype, out.size // matmul.dtype.itemsize)
        and _reads_each_at_its_point(step.kernel, readers[0])
        and not any(writes and x.overlaps(y) for x, writes in used for y in (a, b))
        and not any(x.overlaps(out) and x is not out for x, _ in used)
    )


def _fused(
    matmul: ir.Matmul, launch: ir.Launch | None, use_counts: Counter[Buffer], is_settled: bool
) -> ir.LibraryCall:
    a, b, out = matmul.buffers
    used = list(ir.uses(launch)) if launch else []
    read = [a, b, *(buffer for buffer, writes in used if not writes and buffer is not out)]
    written = [buffer for buffer, writes in used if writes]
    is_wanted = out.entry is not None or use_counts[out] > 2 or not launch
    stored = [out] if is_wanted and out not in written else []
    buffers, epilogue = [*read, *written, *stored], None
    if launch:
        given = used.index((out, False))
        places = [0 if slot == given else buffers.index(x) for slot, (x, _) in enumerate(used)]
        epilogue = Epilogue(launch.kernel, given, places, frozenset(overwritten_slots(launch)))
    result = len(buffers) - 1 if stored else None
    kernel = SmallMatmul(matmul, len(buffers), result, epilogue, is_settled=is_settled)
    return ir.LibraryCall(kernel, [None] * len(read), buffers, user_source())


def _rewritten(steps: Sequence[Step], use_counts: Counter[Buffer]) -> list[Step]:
    small = {n: s for n, s in enumerate(steps) if isinstance(s, ir.Matmul) and is_small(s, 0)}
    # A matmul can wait until the first step that conflicts with it.
    followers: dict[int, int] = {}
    for later, earlier in enumerate(conflicts_among(steps) if small else ()):
        for number in earlier:
            followers.setdefault(number, later)
    rewritten = {
        number: ir.with_bodies(step, [_rewritten(body, use_counts) for body in ir.bodies_of(step)])
        for number, step in enumerate(steps)
    }
    is_settled = settled_among(steps)
    for number, matmul in reversed(small.items()):
        follower = rewritten.get(followers.get(number, -1))
        if (
            isinstance(follower, ir.Launch)
            and _is_epilogue(follower, matmul)
            and is_small(matmul, work_of(follower.kernel.statements))
        ):
            rewritten[followers[number]] = _fused(
                matmul, follower, use_counts, is_settled(matmul.buffers[1])
            )
            del rewritten[number]
        elif is_small(matmul, None):
            rewritten[number] = _fused(matmul, None, use_counts, is_settled(matmul.buffers[1]))
    return list(rewritten.values())


def with_small_matmuls(steps: Sequence[Step]) -> list[Step]:
    use_counts = Counter(x for step in ir.all_steps(steps) for x in ir.buffers_of(step))
    return _rewritten(steps, use_counts)

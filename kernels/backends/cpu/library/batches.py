"""Spreading a library kernel's independent items over threads, each with working memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cpu.llvm.builder import Function, Value
from functrace.kernels.backends.cpu.threads.layout import WORKSPACE_BYTES
from functrace.kernels.backends.cpu.threads.pool import (
    TaskFunction,
    poll_now_and_then,
    polling_period,
)
from functrace.kernels.ir.primitives import library_call

_ALIGNMENT = 64


def aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


class Batch(NamedTuple):
    """`count` items in `tasks` runs. Each needs `memory` bytes, and does about `work`.

    The memory is the thread's workspace if that is enough, and else the task's part of one more
    result, which nothing reads.
    """

    count: int  # type: ignore[assignment]
    tasks: int
    memory: int
    work: int

    def call(self, kernel: Any, operands: Sequence[Array], types: Sequence[ArrayType]) -> Any:
        spare = ArrayType((self.tasks, aligned(self.memory)), dtypes.uint8)
        extra = [spare] if self.memory > WORKSPACE_BYTES else []
        return library_call(*operands, kernel=kernel, types=(*types, *extra))[: len(types)]

    def emit(self, f: Function, buffers: int, item: Callable[[Value, Value], Any]) -> TaskFunction:
        """Finish a task function with `item(number, memory)`, for a step of so many `buffers`."""
        arguments, first, end, memory = f.arguments
        polls = self.count > polling_period(self.work)
        if self.memory > WORKSPACE_BYTES:
            own = f.affine((first, aligned(self.memory)))
            memory = f.at(f.word(arguments, buffers + 1), "i8", own)

        def one(number: Value) -> None:
            item(number, memory)
            if polls:
                poll_now_and_then(f, f.word(arguments, 0), number, self.work, self.count)

        start, stop = (
            f.binary("udiv", f.affine((x, self.count)), self.tasks) for x in (first, end)
        )
        f.loop(start, stop, 1, one)
        f.jump("done")
        f.start("done")
        f.do("ret void")
        return TaskFunction(f, self.tasks, self.count * self.work, polls)

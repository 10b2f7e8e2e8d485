"""Size-generic code for any GPU: the plan with padded kernels, which the back end has compiled.

A back end finds its code for a kernel again by the kernel's identity, through `once_for`.
"""

import dataclasses
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from functrace.core.array import Array, ConcreteArray
from functrace.core.devices import Device, Handle
from functrace.core.dtypes import DType, int32
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.kernels.backend import Code, Target
from functrace.kernels.backends.gpu.matmul_loops import is_small, matmul_kernel
from functrace.kernels.backends.gpu.padding import padded, rounded_up
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.variants import Variants
from functrace.primitives.movement import pad_axis, slice_axis
from functrace.primitives.reductions import MAX_COUNTED_SORT, ordered_bits

Result = TypeVar("Result")
_STORED_COUNTS = range(5, 1 << 31)  # a shorter loop gains little from being one kernel
_MAX_QUICK_SORT = 1 << 16  # elements, whose sort takes little more than its launches
_made: "weakref.WeakKeyDictionary[Kernel, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()


def once_for(kernel: Kernel, make: Callable[..., Result], *arguments: Hashable) -> Result:
    """`make(kernel, *arguments)`. It lives as long as the kernel, so must not refer to that."""
    known, key = _made.setdefault(kernel, {}), (make, *arguments)
    return known[key] if key in known else known.setdefault(key, make(kernel, *arguments))


def for_any_size(target: Target) -> Target:
    """Without the choices that are slow to make, or that give nearby sizes different kernels."""

    def chunk_count(rows: int, width: int) -> int:
        return 1 << target.chunk_count(rows, width).bit_length() >> 1

    return dataclasses.replace(
        target, chunk_count=chunk_count, kernel_seconds=None, misalignment_cost=lambda product: 0
    )


def sort_padded(lower: Callable[..., Any], x: Array, *, axis: int, dtype: DType) -> Array | None:
    """`lower`, a lowering of `argsort` that is compiled for each length, at one of a few lengths.

    The padding has the greatest key, so a stable sort leaves it last.
    """
    if (length := x.shape[axis]) <= MAX_COUNTED_SORT:
        return lower(x, axis=axis, dtype=dtype)
    capacity = rounded_up(length, 1 if x.size <= _MAX_QUICK_SORT else 4)
    keys = ~pad_axis(~ordered_bits(x), axis, 0, capacity - length)
    order = lower(keys, axis=axis, dtype=dtype)
    return None if order is None else slice_axis(order, axis, 0, length)


def padded_code(
    device: Device,
    compile: Callable[[ir.Plan], Code],
    plan: ir.Plan,
    variants: Variants,
) -> Code | None:
    """None if results must repeat, as the order of sums would depend on the earlier sizes."""
    if config.deterministic:
        return None
    first_entry = len(plan.argument_types) + len(plan.constants)
    return _PaddedCode(device, compile, plan, _Rewriter(variants, first_entry))


class _PaddedCode:
    """The numbers of each launch are one more constant of the plan, which it uses up."""

    def __init__(
        self,
        device: Device,
        compile: Callable[[ir.Plan], Code],
        plan: ir.Plan,
        rewriter: "_Rewriter",
    ) -> None:
        self._device, self._place = device, rewriter.first_entry
        steps = rewriter.steps(plan.steps)
        for buffer in {x for step in ir.all_steps(plan.steps) for x in ir.buffers_of(step)}:
            if buffer.entry is not None and buffer.entry >= self._place:
                buffer.entry += len(rewriter.tables)
        self._tables = [np.frombuffer(words, int32) for words in rewriter.tables]
        arrays = [ConcreteArray(x, ArrayType(x.shape, int32)) for x in self._tables]
        constants = [*plan.constants, *arrays]
        self._code = compile(dataclasses.replace(plan, steps=steps, constants=constants))
        self._blocks: list[tuple[Handle, Any]] | None = None

    @property
    def source(self) -> str:
        return self._code.source

    def run(self, handles: Sequence[Handle], /) -> None:
        if self._blocks is None:
            blocks = [self._device.allocate(table.nbytes) for table in self._tables]
            for (handle, _), table in zip(blocks, self._tables):
                self._device.upload(handle, table)
            self._handles, self._blocks = [handle for handle, _ in blocks], blocks
        self._code.run([*handles[: self._place], *self._handles, *handles[self._place :]])


class _Rewriter:
    def __init__(self, variants: Variants, first_entry: int) -> None:
        self.variants, self.first_entry = variants, first_entry
        self.matmuls: dict[Hashable, Kernel] = {}
        self.tables: dict[bytes, ir.Buffer] = {}
        self.kernels: dict[tuple[Kernel, int], tuple[Kernel, list[ir.Buffer]]] = {}
        self.looped: dict[Kernel, int] = {}  # numbers from 1 on, for the kernels within loops

    def steps(self, steps: Sequence[ir.Step], in_loop: bool = False) -> list[ir.Step]:
        return [self._step(step, in_loop) for step in steps]

    def _step(self, step: Any, in_loop: bool) -> ir.Step:
        """In a loop, a kernel shares no code with others, as that would leave more of its sizes
        open. Those that are fixed show a persistent kernel which data stay within a block."""
        if isinstance(step, ir.Matmul) and is_small(step):
            is_fixed = in_loop and step.outline in self.variants.first_matmuls
            made = self.variants.derived if is_fixed else self.matmuls
            kernel = made.get(step.outline) or made.setdefault(step.outline, matmul_kernel(step))
            if is_fixed:
                return ir.Launch(kernel, step.buffers)
            step = ir.Launch(kernel, step.buffers)
        if isinstance(step, ir.Launch):
            place = self.looped.setdefault(step.kernel, len(self.looped) + 1) if in_loop else 0
            if (step.kernel, place) not in self.kernels:
                self.kernels[step.kernel, place] = self._padded(step.kernel, place)
            kernel, table = self.kernels[step.kernel, place]
            return step._replace(kernel=kernel, buffers=[*step.buffers, *table])
        if isinstance(step, ir.Repeat) and step.count in _STORED_COUNTS:
            step = step._replace(stored_count=self._table(struct.pack("=i", step.count)))
        in_loop = in_loop or isinstance(step, (ir.Repeat, ir.While))
        return ir.with_bodies(step, [self.steps(body, in_loop) for body in ir.bodies_of(step)])

    def _padded(self, kernel: Kernel, place: int) -> tuple[Kernel, list[ir.Buffer]]:
        (found, layout), numbers = self.variants.code_for(
            kernel, place, lambda sized, _: padded(sized)
        )
        words = layout.pack(*numbers)
        # Each has a buffer of its own, lest equal numbers make two plans seem to differ.
        return found, [dataclasses.replace(self._table(words))] if words else []

    def _table(self, words: bytes) -> ir.Buffer:
        entry = self.first_entry + len(self.tables)
        return self.tables.setdefault(words, ir.Buffer(len(words), entry))

"""Size-generic code for any GPU: the plan with padded kernels, which the back end has compiled.

A back end finds its code for a kernel again by the kernel's identity, through `once_for`.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from functrace.core.array import ConcreteArray
from functrace.core.devices import Device, Handle
from functrace.core.dtypes import int32
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.kernels.backend import Code, Target
from functrace.kernels.backends.gpu.matmul_loops import is_small, matmul_kernel
from functrace.kernels.backends.gpu.padding import padded
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.variants import Variants

Result = TypeVar("Result")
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
        self.matmuls: dict[tuple[Any, ...], Kernel] = {}
        self.tables: dict[bytes, ir.Buffer] = {}
        self.kernels: dict[Kernel, tuple[Kernel, list[ir.Buffer]]] = {}

    def steps(self, steps: Sequence[ir.Step]) -> list[ir.Step]:
        return list(map(self._step, steps))

    def _step(self, step: Any) -> ir.Step:
        if isinstance(step, ir.Matmul) and is_small(step):
            key = step._replace(buffers=()), *(x.size for x in step.buffers)
            kernel = self.matmuls.get(key) or self.matmuls.setdefault(key, matmul_kernel(step))
            step = ir.Launch(kernel, step.buffers)
        if isinstance(step, ir.Launch):
            if step.kernel not in self.kernels:
                self.kernels[step.kernel] = self._padded(step.kernel)
            kernel, table = self.kernels[step.kernel]
            return step._replace(kernel=kernel, buffers=[*step.buffers, *table])
        if isinstance(step, ir.Branch):
            return step._replace(cases=list(map(self.steps, step.cases)))
        return step._replace(body=self.steps(step.body)) if ir.bodies_of(step) else step

    def _padded(self, kernel: Kernel) -> tuple[Kernel, list[ir.Buffer]]:
        (found, layout), numbers = self.variants.code_for(
            kernel, (), lambda sized, _: padded(sized)
        )
        words = layout.pack(*numbers)
        if words and words not in self.tables:
            self.tables[words] = ir.Buffer(len(words), self.first_entry + len(self.tables))
        return found, [self.tables[words]] if words else []

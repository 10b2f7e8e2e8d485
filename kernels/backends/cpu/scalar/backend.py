"""The scalar back end: a plan as one readable Numba module, which runs on one thread."""

import ctypes
import dataclasses
import functools
import inspect
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from functrace.core.dtypes import DType, bool_, int32, int64
from functrace.kernels.allocator import HOST_POOL
from functrace.kernels.backend import Backend, Target
from functrace.kernels.backends.cpu import machine, numba_support
from functrace.kernels.backends.cpu.callbacks import Callbacks
from functrace.kernels.backends.cpu.scalar.emitter import KernelSource, Source, stored_type
from functrace.kernels.backends.cpu.target import CPU_TARGET, chunk_count
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.runtime.disk_cache import cached

_HEADER = """\
from math import inf, nan

import numpy as np
from numba import carray
from numpy import bool_, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

from functrace.kernels.backends.cpu.numba_support import (
    bitcast, c_function, call_back, from_bfloat16, from_float16, interrupted, matrix, pointer,
    njit_inner, to_bfloat16, to_float16, truncated_quotient,
)"""
_ITERATION_WORK = 1 << 16  # assumed of one iteration, to space the checks for Ctrl-C


@functools.cache
def target() -> Target:
    # A large loop instance unrolls to thousands of statements: minutes for Numba.
    chunks = functools.partial(chunk_count, lanes=1)
    return dataclasses.replace(CPU_TARGET, chunk_count=chunks, max_instance_scalars=16)


class _Module(Source):
    """`main(table)` gives True if it was stopped. After the plan's entries, the table has the
    addresses of the scratch memory and of the callback."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.kernels: dict[str, tuple[str, list[str]]] = {}
        self.host_calls: list[ir.HostCall] = []
        self.line(0, "def main(table):")
        self.line(1, f"scratch, callback = table[{plan.table_size}], table[{plan.table_size + 1}]")
        self.run(1, plan.steps)
        self.line(1, "return False")
        functions = [*(lines for _, lines in self.kernels.values()), self.lines]
        self.text = "\n\n\n".join([_HEADER, *map("\n".join, functions)]) + "\n"

    def address(self, buffer: Buffer) -> str:
        return f"scratch + {buffer.offset}" if buffer.entry is None else f"table[{buffer.entry}]"

    def pointer(self, buffer: Buffer, dtype: DType) -> str:
        return f"pointer({self.address(buffer)}, {stored_type(dtype)})"

    def stop_if(self, depth: int, condition: str) -> None:
        self.line(depth, f"if {condition}:")
        self.line(depth + 1, "return True")

    def run(self, depth: int, steps: Sequence[Step]) -> None:
        if not steps:
            self.line(depth, "pass")
        for step in steps:
            if isinstance(step, ir.Launch):
                self.launch(depth, step)
            elif isinstance(step, ir.Matmul):
                self.multiply(depth, step)
            elif isinstance(step, ir.HostCall):
                addresses = ", ".join([*map(self.address, step.buffers), "0"])
                self.line(depth, f"addresses = np.array([{addresses}])  # of {step.primitive}")
                call = f"call_back(callback, {len(self.host_calls)}, int64(addresses.ctypes.data))"
                self.stop_if(depth, f"{call} or addresses[-1]")  # the read keeps them alive
                self.host_calls.append(step)
            elif isinstance(step, ir.Branch):
                index = f"{self.pointer(step.index, int32)}[0]"
                for number, case in enumerate(step.cases):
                    self.line(depth, f"{'elif' if number else 'if'} {index} == {number}:")
                    self.run(depth + 1, case)
            else:
                assert isinstance(step, (ir.Repeat, ir.While)), "this target has no library kernels"
                count = f"count{depth}"
                self.line(depth, f"{count} = 0")
                if isinstance(step, ir.Repeat):
                    self.line(depth, f"while {count} < {step.count}:")
                    self.line(depth + 1, f"{self.pointer(step.counter, int64)}[0] = {count}")
                else:
                    self.line(depth, f"while {self.pointer(step.flag, bool_)}[0]:")
                self.poll(depth + 1, count, _ITERATION_WORK)
                self.run(depth + 1, step.body)
                self.line(depth + 1, f"{count} += 1")

    def launch(self, depth: int, step: ir.Launch) -> None:
        kernel, name = step.kernel, f"kernel{len(self.kernels)}"
        if kernel.text not in self.kernels:
            self.kernels[kernel.text] = name, KernelSource(kernel).write(name)
        arguments = [
            self.pointer(buffer, slot.dtype) for buffer, slot in zip(step.buffers, kernel.slots)
        ]
        self.stop_if(depth, f"{self.kernels[kernel.text][0]}({', '.join(arguments)})")

    def multiply(self, depth: int, step: ir.Matmul) -> None:
        a, b, out = (self.pointer(buffer, step.dtype) for buffer in step.buffers)
        count, operands = math.prod(step.batch), []
        for start, layout, shape in (
            (a, step.a_layout, (step.m, step.k)),
            (b, step.b_layout, (step.k, step.n)),
        ):
            terms = [
                f" + item // {math.prod(step.batch[axis + 1 :])} % {length} * {stride}"
                for axis, (length, stride) in enumerate(zip(step.batch, layout.batch_strides))
            ]
            numbers = ", ".join(map(str, (*shape, layout.row_stride, layout.column_stride)))
            operands.append(f"matrix({start}, {layout.offset}{''.join(terms)}, {numbers})")
        self.line(depth, f"for item in range({count}):")
        result = f"carray({out}, {(count, step.m, step.n)})[item]"
        self.line(depth + 1, f"np.dot({', '.join(operands)}, {result})")


def _compile(text: str) -> bytes:
    """Object code, which unlike Numba's own functions can be checked, cached and unloaded."""
    namespace: dict[str, Any] = {}
    exec(compile(text, "<functrace kernels>", "exec"), namespace)
    signature = numba.int64(numba.types.CPointer(numba.int64))
    function = numba.cfunc(signature, error_model="numpy")(namespace["main"])
    return machine.emit_object(function.inspect_llvm().replace(function.native_name, "main"))


def _load(text: str) -> machine.Library:
    support = inspect.getsource(numba_support)
    code = cached(machine.cache_key(numba.__version__, support, text), lambda: _compile(text))
    with global_compiler_lock:
        cpu_target.target_context.refresh()  # publishes Numba's allocator and BLAS
    for name in set(re.findall(r'c_function\("(\w+)"', text)):
        machine.maths_symbol(name)
        machine.maths_symbol(name + "f")
    return machine.Library(code)


class NumbaCode:
    def __init__(self, plan: Plan) -> None:
        module = _Module(plan)
        self.source, self._library = module.text, _load(module.text)
        # This keeps the interpreter lock, and raises what a signal handler or a callback did.
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
        self._entry = prototype(self._library.address("main"))
        self._callbacks = Callbacks(module.host_calls)
        self._scratch = HOST_POOL.bin(plan.scratch_size)
        self._pack = struct.Struct(f"{plan.table_size + 2}Q").pack

    def run(self, addresses: Sequence[int]) -> None:
        scratch = self._scratch.lease()
        self._entry(self._pack(*addresses, scratch.block[0], self._callbacks.address))


BACKEND = Backend(target, NumbaCode, lambda: HOST_POOL)

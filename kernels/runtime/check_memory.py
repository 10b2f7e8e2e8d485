"""The setting `check_memory`: run a plan with every buffer apart, poisoned, and between guards.

A read of memory that nothing wrote then gives NaN or -1, and a write where none belongs raises.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import Device
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.allocator import bytes_at
from functrace.kernels.backend import Code
from functrace.kernels.ir.plan import ALIGNMENT, Plan, Repeat, all_steps, buffers_of

_POISON = 0xFF
_GUARD = ALIGNMENT
_UPLOAD_SPILL = 16  # bytes by which the results of a step on the CPU may be padded


def _without_shared_scratch(plan: Plan) -> Plan:
    """Each scratch buffer becomes one more result. The runner keeps its loop counters."""
    steps, types = list(all_steps(plan.steps)), list(plan.result_types)
    counters = {step.counter for step in steps if isinstance(step, Repeat)}
    for buffer in (buffer for step in steps for buffer in buffers_of(step)):
        if buffer.entry is None and buffer not in counters:
            buffer.entry = plan.table_size - len(plan.result_types) + len(types)
            types.append(ArrayType((buffer.size,), dtypes.uint8))
    return dataclasses.replace(plan, result_types=types)


class GuardedCode:
    """Runs a plan on copies of its arrays, and checks what it wrote. It takes over the plan."""

    def __init__(self, plan: Plan, build: Callable[[Plan], Code], device: Device) -> None:
        self._plan, self._device = _without_shared_scratch(plan), device
        self._code = build(self._plan)
        self.source = self._code.source
        arrays: list[Any] = [*plan.argument_types, *plan.constants, *self._plan.result_types]
        self._sizes = [array.nbytes for array in arrays]
        self._first_result = len(plan.argument_types) + len(plan.constants)

    def run(self, addresses: Sequence[int]) -> None:
        self._device.entered(self._run if self._device.xp else self._run_apart)(addresses)

    def _fault(self, entry: int, place: int) -> AssertionError:
        return AssertionError(
            f"Compiled code wrote to byte {place} of buffer {entry}, which has "
            f"{self._sizes[entry]} bytes{' and is read-only' * (entry < self._first_result)}. "
            "This is a fault in functrace."
        )

    def _run_apart(self, handles: Sequence[Any]) -> None:
        """Where handles are not addresses, each buffer gets a block with a guard at its end."""
        device, first, sizes = self._device, self._first_result, self._sizes
        before = [np.full(size + _GUARD, _POISON, dtypes.uint8) for size in sizes]
        for values, handle, size in zip(before, handles[:first], sizes):
            values[:size] = bytes_at(device, handle, size)
        blocks = [device.allocate(values.size) for values in before]
        for (handle, _), values in zip(blocks, before):
            device.upload(handle, values)
        for position, donor in self._plan.reuses.items():
            blocks[first + position] = blocks[donor]
        self._code.run([handle for handle, _ in blocks])
        spill = _UPLOAD_SPILL if getattr(self._code, "on_cpu", None) else 0
        for entry, ((handle, _), expected, size) in enumerate(zip(blocks, before, sizes)):
            found = bytes_at(device, handle, expected.size).copy()
            if entry >= first or entry in self._plan.reuses.values():
                expected[: size + spill] = found[: size + spill]
            if (damaged := found != expected).any():
                raise self._fault(entry, int(damaged.argmax()))
            if first <= entry < len(handles):
                device.upload(handles[entry], found[:size])

    def _run(self, addresses: Sequence[int]) -> None:
        xp, first, reuses = self._device.xp, self._first_result, self._plan.reuses
        starts, end = [], _GUARD
        for size in self._sizes:
            starts.append(end)
            end += ceil_div(size, ALIGNMENT) * ALIGNMENT + _GUARD
        for position, donor in reuses.items():
            starts[first + position] = starts[donor]
        places = [slice(start, start + size) for start, size in zip(starts, self._sizes)]
        arrays = [
            (place, bytes_at(self._device, address, size))
            for place, address, size in zip(places, addresses, self._sizes)
        ]

        memory = xp.full(end, _POISON, dtypes.uint8)
        for place, array in arrays[:first]:
            memory[place] = array
        expected = memory.copy()
        base = self._device.row_major(memory)[0]
        self._code.run([base + start for start in starts])
        for place, array in arrays[first:]:
            array[:] = memory[place]

        for place in places[first:]:
            expected[place] = memory[place]
        if (damaged := memory != expected).any():
            at = int(damaged.argmax())
            start, entry = max(
                (x, n) for n, x in enumerate(starts) if x <= at + _GUARD // 2 or not n
            )
            raise self._fault(entry, at - start)

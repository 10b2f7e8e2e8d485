"""Compiling a program for a device, and calling the result with arrays."""

import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any

from functrace.core.array import ARRAY_CLASS, ConcreteArray, to_device
from functrace.core.devices import CUDA, Device
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.kernels.guards import GuardedCode
from functrace.kernels.memory import Lease
from functrace.kernels.plan import Plan
from functrace.kernels.planning import make_plan
from functrace.kernels.prepare import prepare

_address_of = operator.attrgetter("address")


def backend_for(device: Device) -> Any:
    """A module with `target() -> Target`, `build(plan) -> Code` and `pool() -> Pool`.

    Back ends load on first use, as they bring in LLVM, Numba or CUDA.
    """
    name = "cuda.backend" if device is CUDA else f"cpu.{config.cpu_code}_backend"
    return importlib.import_module(f"functrace.kernels.{name}")


class Executable:
    """A program compiled for one device. The arguments numbered in `donated` may be overwritten."""

    def __init__(
        self, program: Program, signature: Program, device: Device, donated: frozenset[int]
    ) -> None:
        """`program` is simplified and real. Callers see the types of `signature`: the same bytes."""
        self._backend, self.device = backend_for(device), device
        target = self._backend.target()
        self.plan: Plan = make_plan(prepare(program, target), signature, target, donated)
        build = self._backend.build
        self.code = (
            GuardedCode(self.plan, build, device) if config.check_memory else build(self.plan)
        )
        self._results: list[Any] | None = None

    def _get_ready(self) -> list[Any]:
        """What needs the device itself waits for the first call, so compiling does not."""
        pool, plan = self._backend.pool(), self.plan
        self._constants = [to_device(x, self.device) for x in plan.constants]
        self._class = ARRAY_CLASS[self.device]
        self._results = [
            (type, pool.bin(type.nbytes), plan.reuses.get(position))
            for position, type in enumerate(plan.result_types)
        ]
        return self._results

    def __call__(self, arguments: Sequence[ConcreteArray]) -> list[ConcreteArray]:
        """The arguments must be on this device, and of the program's input types."""
        layout = self._get_ready() if self._results is None else self._results
        addresses = [*map(_address_of, arguments), *map(_address_of, self._constants)]
        results, kind, new, spent = [], self._class, object.__new__, []
        for type, bin, donor in layout:
            result = new(kind)
            if donor is None:
                lease = bin.lease()
            else:
                lease = _own_memory(arguments[donor], addresses, bin)
                addresses[donor] = lease.block[0]
                spent.append(arguments[donor])
            result.type, result.memory = type, lease
            result.address = address = lease.block[0]
            addresses.append(address)
            results.append(result)
        for donated in spent:
            donated.delete()
        self.code.run(addresses)
        return results


def _own_memory(donated: ConcreteArray, addresses: list[int], bin: Any) -> Lease:
    """Memory with the contents of `donated` that nothing else can see: its own, or else a copy."""
    if type(donated.memory) is Lease and addresses.count(donated.address) == 1:
        if donated.holds("buffer"):
            del donated.buffer  # our own view of the memory must not count as a reader
        if sys.getrefcount(donated.memory) <= _SOLE_OWNER:
            return donated.memory
    copy = object.__new__(type(donated))
    copy.type, copy.memory = donated.type, bin.lease()
    copy.address = copy.memory.block[0]
    copy.buffer[...] = donated.buffer
    return copy.memory


def _references_of_sole_owner() -> int:
    probe = object.__new__(ConcreteArray)
    probe.memory = object()
    return sys.getrefcount(probe.memory)


_SOLE_OWNER = _references_of_sole_owner()

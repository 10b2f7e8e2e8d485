"""Compiling a program for a device, and calling the result with arrays."""

import collections
import functools
import importlib
import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import ARRAY_CLASS, ConcreteArray, to_device
from functrace.core.devices import CUDA, Device
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.kernels.backend import Code
from functrace.kernels.ir.plan import Plan
from functrace.kernels.pipeline import compile_to_plan
from functrace.kernels.runtime.allocator import Bin, Lease
from functrace.kernels.runtime.cache_key import compiler_version, program_text
from functrace.kernels.runtime.check_memory import GuardedCode
from functrace.kernels.runtime.disk_cache import cached

_Parts = tuple[Code, Sequence[ConcreteArray], Mapping[int, int]]  # the last two as in a `Plan`
_NONE: Mapping[int, Lease] = {}
_blank = object.__new__  # filling the slots of an array is quicker than calling its class


def backend_for(device: Device) -> Any:
    """A module with `target() -> Target`, `build(plan) -> Code` and `pool() -> Pool`.

    One that also has `record(plan)`, `restore(record)` and `identity()` can be spared the passes.
    Back ends load on first use, as they bring in LLVM, Numba or CUDA.
    """
    if device is CUDA:
        return importlib.import_module("functrace.kernels.backends.cuda.backend")
    emitter = "simd" if config.cpu_code == "simd" and _knows_vectors() else "scalar"
    return importlib.import_module(f"functrace.kernels.backends.cpu.{emitter}.backend")


@functools.cache
def _knows_vectors() -> bool:
    processor = importlib.import_module("functrace.kernels.backends.cpu.machine").processor()
    if not processor.vector_bytes:
        warnings.warn(
            f"This processor ({processor.name}) has neither AVX2 nor NEON, so functrace compiles "
            "slower, scalar code through Numba. Set FUNCTRACE_CPU_CODE=numba to choose that.",
            stacklevel=2,
        )
    return bool(processor.vector_bytes)


class Executable:
    """A program compiled for one device. The arguments numbered in `donated` may be overwritten."""

    def __init__(
        self, program: Program, signature: Program, device: Device, donated: frozenset[int]
    ) -> None:
        """`program` is canonical. Callers see its bytes in `signature`'s types."""
        self._backend, self.device = backend_for(device), device
        # Without its equations or its cache, which holds this object.
        signature = Program(signature.inputs, (), signature.outputs)
        self._request = program, signature, self._backend.target(), donated
        self.result_types = signature.output_types
        self.code, self.constants, self.reuses = self._remembered(program) or self._built()
        self._results: list[Any] | None = None

    @functools.cached_property
    def plan(self) -> Plan:
        return compile_to_plan(*self._request)

    def _built(self) -> _Parts:
        plan, build = self.plan, self._backend.build
        code = GuardedCode(plan, build, self.device) if config.check_memory else build(plan)
        return code, plan.constants, plan.reuses

    def _remembered(self, program: Program) -> _Parts | None:
        """By way of the disk cache, where a hit spares all the passes."""
        is_able = hasattr(self._backend, "restore") and not config.check_memory
        if not is_able or not (described := program_text(program)):
            return None
        (text, constants), (_, signature, target, donated) = described, self._request

        def record() -> bytes:
            numbers = {id(x): number for number, x in enumerate(constants)}
            order = [numbers[id(x)] for x in self.plan.constants]
            fields = self._backend.record(self.plan), order, list(self.plan.reuses.items())
            return json.dumps(fields).encode()

        facts = signature.input_types, self.result_types, sorted(donated), self._backend.identity()
        key = [compiler_version(), repr(facts), target.costs, text]
        saved, order, reuses = json.loads(cached(key, record))
        return saved and (self._backend.restore(saved), [constants[n] for n in order], dict(reuses))

    def _get_ready(self) -> list[Any]:
        """What needs the device itself waits for the first call, so compiling does not."""
        pool = self._backend.pool()
        constants = [to_device(x, self.device) for x in self.constants]
        self._constant_addresses = [x.address for x in constants]
        self._constant_memory = [x.memory for x in constants]
        self._class = ARRAY_CLASS[self.device]
        self._results = [
            (type, pool.bin(type.nbytes), self.reuses.get(position))
            for position, type in enumerate(self.result_types)
        ]
        return self._results

    def __call__(self, arguments: Sequence[ConcreteArray]) -> list[ConcreteArray]:
        """The arguments must be on this device, and of the program's input types."""
        layout = self._get_ready() if self._results is None else self._results
        addresses, results, kind = [], [], self._class
        for x in arguments:  # plain loops over slots are the quickest way, for few arrays or many
            addresses.append(x.known_address or x.address)
        if self._constant_addresses:
            addresses += self._constant_addresses
        donations = self._take_donations(arguments, addresses) if self.reuses else _NONE
        for type, bin, donor in layout:
            result = _blank(kind)
            result.memory = lease = bin.lease() if donor is None else donations[donor]
            result.known_address = address = lease.block[0]
            result.type, result.known_buffer = type, None
            addresses.append(address)
            results.append(result)
        try:
            self.code.run(addresses)
        finally:  # not sooner: a donor that is also another argument is read through its own memory
            if donations:
                for donor in donations:
                    arguments[donor].delete()
        return results

    def _take_donations(
        self, arguments: Sequence[ConcreteArray], addresses: list[int]
    ) -> dict[int, Lease]:
        """The memory that each donor gives to a result. Its entry in `addresses` moves there."""
        uses, leases = collections.Counter(addresses), {}
        for _, bin, donor in self._results or ():
            if donor is not None:
                leases[donor] = _own_memory(arguments[donor], uses[addresses[donor]] > 1, bin)
                addresses[donor] = leases[donor].block[0]
        return leases


def _own_memory(donated: ConcreteArray, is_repeated: bool, bin: Bin) -> Lease:
    """Memory with the contents of `donated` that nothing else can see: its own, or else a copy."""
    if type(donated.memory) is Lease and not is_repeated:
        donated.known_buffer = None  # our own view of the memory must not count as a reader
        if sys.getrefcount(donated.memory) <= _SOLE_OWNER:
            return donated.memory
    lease = bin.lease()
    copy = type(donated)(None, donated.type, lease, lease.block[0])
    donated.device.entered(copy.buffer.__setitem__)(..., donated.buffer)
    return lease


def _references_of_sole_owner() -> int:
    probe = _blank(ConcreteArray)
    probe.memory = object()
    return sys.getrefcount(probe.memory)


_SOLE_OWNER = _references_of_sole_owner()

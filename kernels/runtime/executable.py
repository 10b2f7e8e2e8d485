"""Compiling a program for a device, and calling the result with arrays."""

import collections
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from functrace.core import dtypes
from functrace.core.array import ConcreteArray, to_device
from functrace.core.devices import Device, Handle
from functrace.core.errors import DeviceError, located
from functrace.core.locks import COMPILING
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.kernels.allocator import Bin, Lease
from functrace.kernels.backend import Code, Target, backend_for
from functrace.kernels.ir.plan import Plan
from functrace.kernels.pipeline import compile_to_plan
from functrace.kernels.runtime.cache_key import compiler_version, program_text
from functrace.kernels.runtime.check_memory import GuardedCode
from functrace.kernels.runtime.disk_cache import cached
from functrace.kernels.runtime.families import Family, WarmingCode, queued_seconds, sizes_of
from functrace.kernels.runtime.speculation import SpeculativeCode, can_speculate
from functrace.primitives.matmul import matmul

_Parts = tuple[Code, Sequence[ConcreteArray], Mapping[int, int]]  # the last two as in a `Plan`
_Layout = list[tuple[ArrayType, Bin, int | None]]  # each result's type, its memory, and any donor
_Loaded = tuple[Code, _Layout, list[Handle], list[Any]]  # with the constants' handles and memory
_LONG_WORK, _TERMS_OF_AN_ELEMENT = 1 << 27, 64  # in elements computed; a product's terms are quick
_NONE: Mapping[int, Lease] = {}
_blank = object.__new__  # filling the slots of an array is quicker than calling its class


class Executable:
    """A program compiled for one device. The arguments numbered in `donated` may be overwritten."""

    def __init__(
        self,
        canonical: Callable[[Target], Program],
        signature: Program,
        device: Device,
        donated: frozenset[int],
        family: Family | None = None,
        compiling: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`canonical` gives the program for a target. `signature` is that as it was traced.

        In a `family`, it may start with size-generic code, and later specialize while `compiling`.
        """
        self._backend, self.device = backend_for(device), device
        self._family, self._compiling = family if self._backend.generic else None, compiling
        self._canonical, self._donated, self._sizes = canonical, donated, sizes_of(signature)
        # Without its equations or its cache, which holds this object.
        self._signature = Program(signature.inputs, (), signature.outputs)
        self.result_types, self._is_on_host = signature.output_types, device.is_host
        self.reused_code = 0.0  # the share of its steps that needed no new machine code
        self.code, self.constants, self.reuses = self._generic() or self._specialized()
        self._loaded: _Loaded | None = None

    def _request_for(self, target: Target) -> tuple[Program, Program, Target, frozenset[int]]:
        program = self._canonical(target)
        _require_types(program, target, self.device)
        self._may_be_long = not self.device.is_host and _may_be_long(program)
        return program, self._signature, target, self._donated

    @functools.cached_property
    def _request(self) -> tuple[Program, Program, Target, frozenset[int]]:
        return self._request_for(self._backend.target())

    @functools.cached_property
    def plan(self) -> Plan:
        return compile_to_plan(*self._request)

    @property
    def is_generic(self) -> bool:
        return isinstance(self.code, WarmingCode)

    def specialize(self) -> None:
        """Replace size-generic code, if it has that, with code for its own sizes."""
        if self.is_generic:
            with self._compiling():
                if self.is_generic:  # unless another thread has just done so
                    code, self.constants, self.reuses = self._specialized()
                    self.code, self._loaded = code, None

    def _generic(self) -> _Parts | None:
        variants = self._family and self._family.variants_for(
            self._sizes, self._signature.input_types
        )
        if not (self._family and variants and self._backend.generic) or config.check_memory:
            return None
        start, target = time.perf_counter(), self._backend.generic_target(self._backend.target())
        plan = compile_to_plan(*self._request_for(target), self._family.next_kernels())
        seconds = time.perf_counter() - start
        generated, served = variants.generated, variants.served
        if self._speculates(plan) or not (code := self._backend.generic(plan, variants)):
            return None
        self.reused_code = 1 - (variants.generated - generated) / max(variants.served - served, 1)
        queued = queued_seconds(plan.steps) if target.is_asynchronous else 0
        return WarmingCode(code, seconds, queued, self.specialize), plan.constants, plan.reuses

    def _speculates(self, plan: Plan) -> bool:
        return self._backend.target().is_asynchronous and can_speculate(plan)

    def _specialized(self) -> _Parts:
        parts = self._from_disk_cache(self._request[0]) or self._built()
        if self._family:
            self._family.note_specialized(self._sizes, vars(self).get("plan"))
        return parts

    def _built(self) -> _Parts:
        plan, build = self.plan, self._backend.compile
        code: Code
        if config.check_memory:
            code = GuardedCode(plan, build, self.device)
        elif self._speculates(plan):
            code = SpeculativeCode(plan, self._backend, self.device)
        else:
            code = build(plan)
        return code, plan.constants, plan.reuses

    def _from_disk_cache(self, program: Program) -> _Parts | None:
        """A hit skips all the passes. None if the program or the back end cannot be cached."""
        serializer = self._backend.serializer
        if not serializer or config.check_memory or not (described := program_text(program)):
            return None
        (text, constants), (_, signature, target, donated) = described, self._request

        def record() -> bytes:
            numbers = {id(x): number for number, x in enumerate(constants)}
            order = [numbers[id(x)] for x in self.plan.constants]
            fields = serializer.serialize(self.plan), order, list(self.plan.reuses.items())
            return json.dumps(fields).encode()

        facts = signature.input_types, self.result_types, sorted(donated), serializer.cache_key()
        key = [compiler_version(), repr(facts), target.costs, text]
        saved, order, reuses = json.loads(cached(key, record))
        used = [constants[number] for number in order]
        return saved and (serializer.deserialize(saved), used, dict(reuses))

    def _load_on_device(self) -> _Loaded:
        """What needs the device itself waits for the first call, so compiling does not."""
        with COMPILING if self.is_generic else nullcontext():  # lest it be specialized meanwhile
            pool = self._backend.pool()
            constants = [to_device(x, self.device) for x in self.constants]
            layout = [
                (type, pool.bin(type.nbytes), self.reuses.get(position))
                for position, type in enumerate(self.result_types)
            ]
            memory = [x.memory for x in constants]
            self._loaded = self.code, layout, [x.handle for x in constants], memory
            return self._loaded

    def __call__(self, arguments: Sequence[ConcreteArray]) -> list[ConcreteArray]:
        """The arguments must be on this device, and of the program's input types."""
        code, layout, constants, _memory = self._loaded or self._load_on_device()
        handles, results, device = [], [], self.device
        for x in arguments:  # plain loops over slots are the quickest way, for few arrays or many
            handles.append(x.known_handle or x.handle)
        if constants:
            handles += constants
        donations = self._take_donations(arguments, handles, layout) if self.reuses else _NONE
        for type, bin, donor in layout:
            result = _blank(ConcreteArray)
            if donor is not None:
                lease = donations[donor]
            else:
                try:  # `bin.lease()`, without the cost of a call
                    block = bin.free.pop()
                    lease = Lease()
                    lease.bin, lease.block = bin, block
                except IndexError:
                    lease = bin.lease()
            result.memory = lease
            result.known_handle = handle = lease.block[0]
            result.type, result.device, result.known_buffer = type, device, None
            handles.append(handle)
            results.append(result)
        try:
            if self._is_on_host:
                code.run(handles)
            else:
                if self._may_be_long:
                    device.fence()
                code.run(handles)
                for result in results:
                    result.ticket = device.ticket
        finally:  # not sooner: a donor that is also another argument is read through its own memory
            if donations:
                for donor in donations:
                    arguments[donor].delete()
        return results

    def _take_donations(
        self, arguments: Sequence[ConcreteArray], handles: list[Handle], layout: _Layout
    ) -> dict[int, Lease]:
        """The memory that each donor gives to a result. Its entry in `handles` moves there."""
        uses, leases = collections.Counter(handles), {}
        for _, bin, donor in layout:
            if donor is not None:
                leases[donor] = _own_memory(arguments[donor], uses[handles[donor]] > 1, bin)
                handles[donor] = leases[donor].block[0]
        return leases


def _may_be_long(program: Program) -> bool:
    """Whether it is worth a fence, which takes microseconds, so that earlier arrays need not wait
    for it to be ready."""
    work = 0
    for e in program.equations:
        terms = e.operands[0].type.shape[-1] if e.primitive is matmul else 0
        work += sum(x.type.size for x in e.results) * (1 + terms // _TERMS_OF_AN_ELEMENT)
    return work >= _LONG_WORK or any(any(e.bodies()) for e in program.equations)


def _require_types(program: Program, target: Target, device: Device) -> None:
    if target.element_types is None:
        return
    for var in itertools.chain(program.inputs, *(e.results for e in program.equations)):
        if dtypes.element_type(var.type.dtype) not in target.element_types:
            problem = f"The back end of {device} has no {var.type.dtype}, as a {var.type} needs."
            raise DeviceError(located(problem, "Use another type, or another device."))
    for body in itertools.chain(*(e.bodies() for e in program.equations)):
        _require_types(body, target, device)


def _own_memory(donated: ConcreteArray, is_repeated: bool, bin: Bin) -> Lease:
    """Memory with the contents of `donated` that nothing else can see: its own, or else a copy."""
    if type(donated.memory) is Lease and not is_repeated:
        donated.known_buffer = None  # our own view of the memory must not count as a reader
        if sys.getrefcount(donated.memory) <= _SOLE_OWNER:
            return donated.memory
    lease, device = bin.lease(), donated.device
    if not device.has_buffers_for([donated.type]):
        device.upload(lease.block[0], donated.host_value("A copy"))
    else:
        copy = device.view(None, lease.block[0], donated.type)
        device.entered(copy.__setitem__)(..., donated.buffer)
    return lease


def _references_of_sole_owner() -> int:
    probe = _blank(ConcreteArray)
    probe.memory = object()
    return sys.getrefcount(probe.memory)


_SOLE_OWNER = _references_of_sole_owner()

"""A kernel that the user wrote, as a primitive: CUDA C or WGSL on a GPU, or its CPU twin."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from functrace.core.array import Array, ConcreteArray, common_device, to_device
from functrace.core.devices import Device, device_of
from functrace.core.errors import DeviceError, located
from functrace.core.primitive import Primitive
from functrace.core.tracing import trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.backend import backend_for
from functrace.kernels.runtime.executable import Executable

_RUNS = {"CUDA C": "cuda", "WGSL": "wgpu"}


@dataclass(frozen=True)
class UserCall:
    """One way of calling a user's kernel. Threads numbered `threads` and up do nothing."""

    language: str
    source: str
    name: str
    twin: Callable[..., Any] | None
    takes: tuple[ArrayType, ...]
    gives: tuple[ArrayType, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    threads: int | None
    zeroed: bool

    def __repr__(self) -> str:
        return self.name


def _run_twin(xp: Any, *buffers: np.ndarray, call: UserCall) -> list[np.ndarray]:
    assert call.twin
    results = [(np.zeros if call.zeroed else np.empty)(t.shape, t.dtype) for t in call.gives]
    on_host = buffers if xp is np else map(device_of(xp).to_numpy, buffers)
    call.twin(*map(_read_only, on_host), *results)
    return results


def _read_only(buffer: np.ndarray) -> Any:
    if not buffer.ndim:
        return buffer[()]
    view = np.ascontiguousarray(buffer).view()
    view.flags.writeable = False
    return view


def _infer(*types: ArrayType, call: UserCall) -> tuple[ArrayType, ...]:
    return call.gives


_twin = Primitive("cpu_twin", _infer, _run_twin, multiple_results=True)


def _on_cpu(*operands: Array, call: UserCall) -> list[Array]:
    if call.twin is None:
        problem = f"The kernel `{call.name}` is only {call.language}, which this device cannot run."
        remedy = f"Give custom_kernel a twin, cpu=..., or use the device {_RUNS[call.language]!r}."
        raise DeviceError(located(problem, remedy))
    return _twin(*operands, call=call)


@functools.lru_cache(maxsize=256)
def _compiled_alone(call: UserCall, device: Device) -> Executable:
    lowerings = backend_for(device).target().custom_lowerings
    lower = lowerings[user_kernel] if device.name == _RUNS[call.language] else _on_cpu
    program = trace_closed(functools.partial(lower, call=call), call.takes)
    return Executable(lambda target: program, program, device, frozenset())


def _run(*operands: ConcreteArray, call: UserCall) -> Any:
    device = common_device(operands, f"The kernel `{call.name}`")
    placed = [to_device(x, device) for x in operands]
    return _on_cpu(*placed, call=call) if device.is_host else _compiled_alone(call, device)(placed)


user_kernel = Primitive(
    "custom_kernel",
    _infer,
    _run,
    decompose=_on_cpu,
    composite=True,
    multiple_results=True,
    runs_programs=True,
)

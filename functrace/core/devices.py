"""The interface of a device, the CPU's implementation of it, and the choice of a default device."""

import abc
import ctypes
import functools
import importlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np

from functrace.core import dtypes
from functrace.core.axes import HOST_LINK, MEMORY_LINK, World, process_count, process_index
from functrace.core.errors import DeviceError
from functrace.core.settings import DEVICE_ALIASES, DEVICES, config
from functrace.core.types import ArrayType, ceil_div

Handle = Any  # names row-major memory to compiled code: an address, or any other hashable object
Block = tuple[Handle, Any]  # with the object that owns the memory

MEMORY_KINDS = "device", "pinned_host", "unpinned_host"  # on the CPU, all are the same memory

_XLA_DEVICE_COUNT = r"xla_force_host_platform_device_count=(\d+)"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Reserve(Protocol):
    """Memory that no array uses, kept so that later work need not allocate."""

    @property
    def idle_bytes(self) -> int: ...

    def release(self) -> None: ...


class Seats(Protocol):
    """The state of some devices that run at the same time, each known by its position."""

    def take(self, position: int) -> None:
        """Make the calling thread that device's, for good."""

    def reset(self) -> None:
        """Prepare for a run."""

    def stop(self) -> None:
        """Have each device end its run when it comes to a collective."""

    def leave(self, position: int) -> bool:
        """Note the end of that device's run. The result is whether it gave up on another."""


class Ticket:
    """Stands for the work that a device is given up to its next `fence`."""

    def __init__(self, is_done: Callable[[], bool]) -> None:
        self.is_done = is_done


class Memory(NamedTuple):
    """One of the `MEMORY_KINDS` of a device."""

    device: "Device"
    kind: str

    def addressable_by_devices(self) -> list["Device"]:
        return [self.device]


class Client(NamedTuple):
    """The devices of one platform."""

    platform: str
    device: "Device"

    def devices(self) -> list["Device"]:
        """Those of the whole job, by process. Every process has as many as this one."""
        own, ranks = self.local_devices(), range(process_count())
        return [x if k == process_index() else _remote(x, k) for k in ranks for x in own]

    def device_count(self) -> int:
        return len(self.devices())

    def process_index(self) -> int:
        return process_index()

    def local_devices(self) -> list["Device"]:
        return self.device.siblings()

    def local_device_count(self) -> int:
        return len(self.local_devices())

    @property
    def platform_version(self) -> str:
        return self.device.name

    @property
    def runtime_type(self) -> str:
        return "functrace"


class Device(abc.ABC):
    """A place where arrays live and computations run, in the order in which they are queued."""

    name: str  # its key in `settings.DEVICES`
    platform: str
    backend: str  # "module:function", where the function gives this device's `Backend`
    index = 0  # its place among its `siblings`
    ordinal = 0  # the number by which other libraries know it
    is_host = False  # whether its buffers are NumPy arrays

    def __init__(self) -> None:
        self.reserves: list[Reserve] = []  # back ends add theirs
        self.ticket = None if self.is_host else Ticket(self.is_idle)  # which new arrays take

    def has_buffers_for(self, types: Iterable[ArrayType]) -> bool:
        """Whether the array module can hold these. If not, only compiled code can use them."""
        if self.xp is None:
            return False
        return self.is_host or not any(type.dtype in dtypes.NARROW for type in types)

    def why_unusable(self) -> str | None:
        """What is missing, or None if the device works. It must be cheap after the first call."""
        return None

    def is_candidate(self) -> bool:
        """Whether the automatic choice considers it."""
        return True

    def is_started(self) -> bool:
        """False if nothing has asked for it yet, and `why_unusable` would be slow to answer."""
        return True

    def is_present(self) -> bool:
        """Whether the hardware exists, so that being unusable deserves a warning."""
        return False

    def siblings(self) -> list["Device"]:
        """This process's devices of this kind."""
        return [self]

    def current(self) -> "Device":
        """The sibling that this thread has `entered`."""
        return self

    def link_among(self, devices: Sequence["Device"], processes: World | None) -> str:
        """What carries collectives between these siblings, and those of the other `processes`."""
        return HOST_LINK

    def seats(self, count: int) -> Seats | None:
        """What `count` siblings need to run a program together, each on a thread."""
        return None

    @property
    def local(self) -> "Device":
        """Itself; or, for another process's device, the one that has its place in this process."""
        return self

    @property
    def id(self) -> int:
        """Its place among the job's devices of this kind."""
        rank = self.process_index
        return rank * len(self.siblings()) + self.index if rank else self.index

    @property
    def process_index(self) -> int:
        return process_index()

    host_id = task_id = property(lambda self: self.process_index)
    local_hardware_id = property(lambda self: self.index)

    @property
    def client(self) -> Client:
        return Client(self.platform, self.siblings()[0])

    def addressable_memories(self) -> list[Memory]:
        """Where its arrays can be kept."""
        return [Memory(self, kind) for kind in MEMORY_KINDS[: None if self.is_host else 1]]

    def default_memory(self) -> Memory:
        return self.addressable_memories()[0]

    @property
    def device_kind(self) -> str:
        """The model of a GPU, or the word cpu."""
        return self.platform

    @property
    def warp_size(self) -> int:
        """How many threads run in lockstep: 1 on the CPU."""
        return 1

    @abc.abstractmethod
    def allocate(self, size: int) -> Block:
        """`size` bytes with any contents, or a MemoryError."""

    @abc.abstractmethod
    def upload(self, handle: Handle, values: np.ndarray) -> None:
        """Queue a row-major copy of `values`, which may be changed as soon as this returns."""

    @abc.abstractmethod
    def download(self, handle: Handle, type: ArrayType) -> np.ndarray:
        """Wait for the queued work, and copy an array to the host."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the queued work."""

    def is_idle(self) -> bool:
        return True

    def marker(self) -> Callable[[], bool]:
        """A test of whether the work that is queued now has finished."""
        return self.is_idle

    def fence(self) -> None:
        """Let the arrays that exist now be ready, whatever is queued after them."""
        ended, self.ticket = self.ticket, Ticket(self.is_idle)
        if ended:
            ended.is_done = self.marker()

    def memory_stats(self) -> dict[str, int]:
        """Counts of bytes. `bytes_idle` is what `release_memory` would give back.

        A GPU also has `bytes_in_use` by arrays, `bytes_reserved` from the driver, its
        `bytes_limit`, and the size and use of the pinned host buffers through which data travels.
        """
        return {"bytes_idle": sum(reserve.idle_bytes for reserve in self.reserves)}

    def release_memory(self) -> None:
        """Give back the memory that is kept for reuse. Arrays and compiled functions stay valid."""
        for reserve in self.reserves:
            reserve.release()

    def entered(self, function: _Function) -> _Function:
        """`function`, run with this device made current, as work on its buffers must be."""
        return function

    def left(self, function: _Function) -> _Function:
        """A user's `function`, run from an `entered` one with the user's own state restored."""
        return function

    def retry_on_oom(self, function: _Function) -> _Function:
        """`function`, tried again without the reserves if the device's memory runs out."""
        return function

    # The rest is for a device with a NumPy-like module, whose arrays are called buffers. Without
    # one, each eager operation is compiled as a program of one equation.

    array_module: str | None = None
    dlpack_types: tuple[int, ...] = ()  # the `DLDeviceType`s that the module can view
    array_interface: str | None = None  # an attribute that other libraries' arrays here may have
    stream: int | None = None  # our queue's number, in DLPack and in that interface

    @functools.cached_property
    def xp(self) -> Any:
        """The array module, or None."""
        return self.array_module and importlib.import_module(self.array_module)

    def eager_impl(self, primitive: Any) -> Callable[..., Any]:
        """The primitive's `impl`, or this device's replacement for it."""
        return primitive.impl

    def special_function(self, name: str) -> Callable[..., Any]:
        """The function of buffers that matches `scipy.special`'s."""
        raise NotImplementedError

    def view(self, owner: Any, handle: Handle, type: ArrayType) -> Any:
        """A writable buffer over memory that `owner` keeps alive; None without an array module."""
        return None

    def view_by_interface(self, x: Any) -> Any:
        """A buffer over an array that has the `array_interface`."""
        raise NotImplementedError

    def row_major(self, buffer: Any) -> Block:
        """Memory that compiled code can read. Its owner is `buffer`, or a copy of that."""
        raise NotImplementedError

    def to_numpy(self, buffer: Any) -> np.ndarray:
        """A new NumPy array with a buffer's values: a view of it, if that is possible."""
        raise NotImplementedError

    def id_of(self, buffer: Any) -> int:
        """Which device of this kind holds a buffer that another library made."""
        return self.ordinal

    def through_host(self, source: Any, target: Any, work: Callable[[Any, Any], None]) -> None:
        """Fill one row-major buffer from another, by `work` on NumPy arrays in their place."""
        work(source, target)

    def __reduce__(self) -> tuple[Any, ...]:
        return listed_device, (self.name, self.index)

    def __repr__(self) -> str:
        return f"{self.name}:{self.id}"


class RemoteDevice(Device):
    """A device of another process. It can be a part of a mesh.

    By itself it stands for its `local` counterpart, so `devices()[0]` serves in every process.
    """

    def __init__(self, counterpart: Device, rank: int) -> None:
        super().__init__()
        self._counterpart, self._rank = counterpart, rank
        self.name, self.platform = counterpart.name, counterpart.platform
        self.index, self.is_host = counterpart.index, counterpart.is_host

    def siblings(self) -> list[Device]:
        return self._counterpart.siblings()

    @property
    def local(self) -> Device:
        return self._counterpart

    @property
    def process_index(self) -> int:
        return self._rank

    @property
    def device_kind(self) -> str:
        return self._counterpart.device_kind

    def memory_stats(self) -> dict[str, int]:
        return self._counterpart.memory_stats()

    def release_memory(self) -> None:
        self._counterpart.release_memory()

    def synchronize(self) -> None:
        self._counterpart.synchronize()

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise DeviceError(f"{self} belongs to process {self._rank}, not to this one.")

    allocate = upload = download = _refuse  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return _device_of_process, (self._counterpart, self._rank)


_remote = functools.cache(RemoteDevice)


def _device_of_process(counterpart: Device, rank: int) -> Device:
    return counterpart if rank == process_index() else _remote(counterpart, rank)


class _Exposed:
    """Shows NumPy some memory, which stays alive as long as the view."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, address: int, type: ArrayType) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": type.shape,
            "typestr": f"|V{type.dtype.itemsize}",  # the interface cannot name every type
            "version": 3,
        }


class CpuDevice(Device):
    """The host. Handles are addresses, and buffers are NumPy arrays."""

    name = platform = "cpu"
    backend = "functrace.kernels.backends.cpu.backend:backend"
    is_host, array_module = True, "numpy"
    dlpack_types = 1, 3  # kDLCPU, kDLCUDAHost

    def siblings(self) -> list[Device]:
        """They share the memory, and divide the cores when they run together."""
        count = config.num_cpu_devices
        if count < 0:
            asked = re.findall(_XLA_DEVICE_COUNT, os.environ.get("XLA_FLAGS", ""))
            count = int(asked[-1]) if asked else 1
        return [CPU, *map(_further_cpu, range(1, count))]

    def link_among(self, devices: Sequence[Device], processes: World | None) -> str:
        return HOST_LINK if processes else MEMORY_LINK

    def seats(self, count: int) -> Seats:
        return load("functrace.kernels.backends.cpu.threads.seats:Seats")(count)

    def allocate(self, size: int) -> Block:
        try:
            owner = np.empty(size + 64, np.uint8)
        except (MemoryError, ValueError, OverflowError):
            raise MemoryError(f"Cannot allocate {size:,} bytes of host memory.") from None
        return ceil_div(owner.ctypes.data, 64) * 64, owner

    def upload(self, handle: int, values: np.ndarray) -> None:
        self.view(None, handle, ArrayType(values.shape, values.dtype))[...] = values

    def download(self, handle: int, type: ArrayType) -> np.ndarray:
        return self.view(None, handle, type).copy()

    def special_function(self, name: str) -> Callable[..., Any]:
        return getattr(importlib.import_module("scipy.special"), name)

    def view(self, owner: Any, handle: int, type: ArrayType) -> np.ndarray:
        return np.asarray(_Exposed(owner, handle, type)).view(dtypes.storage(type.dtype))

    def row_major(self, buffer: Any) -> Block:
        if not (buffer.flags.c_contiguous and buffer.flags.aligned):
            buffer = np.array(buffer, order="C")
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(buffer)), buffer
        except (TypeError, ValueError):  # read-only, empty or bfloat16: this way is slower
            return buffer.ctypes.data, buffer

    def to_numpy(self, buffer: np.ndarray) -> np.ndarray:
        return buffer.view()


CPU = CpuDevice()


@functools.cache
def _further_cpu(index: int) -> Device:
    device = CpuDevice()
    device.index, device.reserves = index, CPU.reserves
    return device


@functools.cache
def load(path: str) -> Any:
    """The object at "module:name". Devices and back ends load late, as their libraries are big."""
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


def listed_device(name: str, index: int = 0) -> Device:
    """The device of this name, usable or not: code can be compiled for it either way."""
    if (path := DEVICES.get(DEVICE_ALIASES.get(name, name))) is None:
        *others, last = map(repr, sorted(DEVICES))
        known = f"{', '.join(others)} and {last}"
        raise DeviceError(f"Unknown device {name!r}. The devices are {known}.")
    return _sibling(load(path), index) if index else load(path)


def _sibling(first: Device, index: int) -> Device:
    if index >= len(siblings := first.siblings()):
        raise DeviceError(f"There is no device {first.name}:{index}. This process has {siblings}.")
    return siblings[index]


def listed_devices() -> Iterator[Device]:
    """All of them, in order of preference."""
    return map(load, DEVICES.values())


def usable_devices() -> list[Device]:
    """Those that work, among the default one and any others that are quick to ask."""
    current_device()
    return [x for x in listed_devices() if x.is_started() and not x.why_unusable()]


def device_named(name: str) -> Device:
    if reason := (device := listed_device(name)).why_unusable():
        raise DeviceError(f"{device.name.upper()} was asked for, but {reason}.")
    return device


def device_of(xp: Any) -> Device:
    """The device on which an `impl` that was given `xp` is running."""
    return (
        CPU
        if xp is np
        else next(x for x in listed_devices() if x.array_module == xp.__name__).current()
    )


@functools.cache
def _best_device() -> Device:
    passed_over = []
    for device in (x for x in listed_devices() if x.is_candidate()):
        if (reason := device.why_unusable()) is None:
            break
        passed_over += [reason] * device.is_present()
    name = "the CPU" if device.is_host else device.name
    for reason in passed_over:
        quiet = f"FUNCTRACE_DEVICE={device.name} chooses it without this warning."
        warnings.warn(f"A GPU is present, but {reason}. Using {name}; {quiet}", stacklevel=2)
    return device


def current_device() -> Device:
    """Where new arrays go."""
    name = config.device
    first = _best_device() if name is None else CPU if name == "cpu" else device_named(name)
    return _sibling(first, config.device_index) if config.device_index else first


def __getattr__(name: str) -> Device:
    """Saved pickles refer to a device by its name in capitals, in this module."""
    if name.isupper() and name.lower() in DEVICES:
        return listed_device(name.lower())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

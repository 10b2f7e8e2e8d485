"""The CUDA driver. Constants come from cuda-bindings, but calls go through ctypes, where a symbol
names one version of a function and a launch costs a microsecond.

All work goes to the default stream of the `GpuScope`'s context, which must be current.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from functrace.core.errors import DeviceError
from functrace.kernels.backends.cuda import probe
from functrace.kernels.backends.cuda.scope import gpu_scope, on_gpu, per_gpu
from functrace.kernels.backends.gpu.limits import Limits as SchedulingLimits

Handle = int
WARP = 32

WHILE, SWITCH = "CU_GRAPH_COND_TYPE_WHILE", "CU_GRAPH_COND_TYPE_SWITCH"
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a CUgraphEdgeData: two ports and a type
_MIN_DRIVER_FOR_SWITCH = 12_080


class Limits(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    processors: int  # streaming multiprocessors (SMs)
    registers: int  # of one block
    shared_bytes: int  # the most that one block can ask for
    memory: int
    has_conditional_nodes: bool
    scheduling: SchedulingLimits = SchedulingLimits()

    @property
    def has_tensor_cores(self) -> bool:
        """Those that our kernels can use, with TF32 and bfloat16."""
        return self.architecture >= 80


@functools.cache
def _library() -> Any:
    if reason := probe.why_cuda_is_unusable():
        raise DeviceError(f"This program was compiled for CUDA, but {reason}.")
    return probe.cuda_driver()


def _cu() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def symbol(name: str) -> Any:
    return getattr(_library(), name)


def fail(name: str, status: int) -> None:
    text = c_char_p()
    symbol("cuGetErrorString")(status, byref(text))
    error = MemoryError if status == _cu().CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    raise error(f"{name} failed: {(text.value or b'unknown error').decode()} (status {status}).")


def call(name: str, *arguments: Any) -> None:
    if status := symbol(name)(*arguments):
        fail(name, status)


def create(name: str, *arguments: Any) -> Handle:
    """Call a function whose first argument receives a handle."""
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result.value or 0


@functools.cache
def limits() -> Limits:
    """The device's. Without one, code is still compiled, for an H100."""
    if probe.why_cuda_is_unusable():
        return Limits(90, 132, 65_536, 227 << 10, 80 << 30, has_conditional_nodes=True)
    attributes = _cu().CUdevice_attribute
    get = lambda name: probe.gpu_attribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}").value)
    processors, registers = get("MULTIPROCESSOR_COUNT"), get("MAX_REGISTERS_PER_BLOCK")
    shared = get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    call("cuDeviceTotalMem_v2", byref(memory := c_size_t()), 0)
    conditional = probe.driver_version() >= _MIN_DRIVER_FOR_SWITCH
    architecture = probe.gpu_architecture()
    scheduling = SchedulingLimits(
        processors,
        max_threads=get("MAX_THREADS_PER_MULTIPROCESSOR"),
        registers=registers,
        cache_bytes=get("L2_CACHE_SIZE"),
        hertz=1e3 * get("CLOCK_RATE"),
        bandwidth=1e3 * get("MEMORY_CLOCK_RATE") * get("GLOBAL_MEMORY_BUS_WIDTH") / 4,
        has_vector_atomics=architecture >= 90,
    )
    return Limits(
        architecture, processors, registers, shared, memory.value, conditional, scheduling
    )


@on_gpu
def load_functions(image: bytes, names: Sequence[str]) -> list[Handle]:
    """Load compiled code. It stays on the device, as unloading would wait for all queued work."""
    module = c_void_p(create("cuModuleLoadData", image))
    return [create("cuModuleGetFunction", module, name.encode()) for name in names]


def allow_shared_bytes(function: Handle, count: int) -> None:
    """Above 48 KiB, a function must ask for its dynamic shared memory before it is launched."""
    attribute = _cu().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", c_void_p(function), attribute.value, count)


class _Geometry(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("geometry", _Geometry),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("geometry", _Geometry),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


class Call:
    """A function with its launch geometry and arguments, all of them 8-byte `words`.

    Each of the first `scalars` words is one parameter, and the rest together are the last.
    A function that `waits` for the kernel before it is one that the prelude's KERNEL defined.
    """

    is_long = False  # whether its launch is a negligible part of its time

    def __init__(
        self,
        function: Handle,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        scalars: int,
        words: Sequence[int],
        shared_bytes: int = 0,
        waits: bool = False,
    ) -> None:
        self.function, self.waits = c_void_p(function), waits
        self.geometry = _Geometry((*grid, 1, 1)[:3], (*block, 1, 1)[:3], shared_bytes)
        self.words = (c_uint64 * len(words))(*words)
        start = ctypes.addressof(self.words)
        self.parameters = (c_void_p * (scalars + 1))(*range(start, start + 8 * scalars + 8, 8))

    @functools.cached_property
    def launch(self) -> Any:
        """Queues it with the current `words`, and returns the driver's status."""
        # ctypes passes references as they are, and converts anything else at each call.
        config, function = (
            byref(_LaunchConfig(self.geometry)),
            c_void_p.from_param(self.function.value),
        )
        launch = symbol("cuLaunchKernelEx")
        return functools.partial(launch, config, function, byref(self.parameters), None)

    def run(self) -> None:
        if status := self.launch():
            fail("A kernel launch", status)


def _handles(nodes: Sequence[Handle]) -> tuple[Any, c_size_t]:
    return (c_void_p * len(nodes))(*nodes) if nodes else None, c_size_t(len(nodes))


class Graph:
    """A graph under construction. Each method adds work that runs `after` some nodes."""

    def __init__(self, handle: Handle) -> None:
        self.handle = c_void_p(handle)
        self._overlappable: set[Handle] = set()

    def add_call(
        self, after: Sequence[Handle], kernel: Call, is_cooperative: bool = False
    ) -> list[Handle]:
        params = _KernelNode(kernel.function, kernel.geometry, ctypes.addressof(kernel.parameters))
        # A kernel that does its own waiting can be launched while those before it run. They then
        # share a processor's cache and its division, which a long one can lose much by.
        waits = kernel.waits and not (is_cooperative or kernel.is_long)
        waits = waits and limits().architecture >= 90
        overlaps = waits and self._overlappable.issuperset(after)
        before = _handles(() if overlaps else after)
        node = create("cuGraphAddKernelNode", self.handle, *before, byref(params))
        for earlier in after if overlaps else ():
            ends = (byref(c_void_p(end)) for end in (earlier, node))
            call("cuGraphAddDependencies_v2", self.handle, *ends, _PROGRAMMATIC_EDGE, c_size_t(1))
        if waits:
            self._overlappable.add(node)
        if is_cooperative:
            attribute = _cu().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE.value
            call("cuGraphKernelNodeSetAttribute", c_void_p(node), attribute, (c_int * 16)(1))
        return [node]

    def await_fully(self, nodes: Sequence[Handle]) -> None:
        """No work that is added after these nodes may start before they end."""
        self._overlappable.difference_update(nodes)

    def add_captured(self, after: Sequence[Handle], queue: Any) -> list[Handle]:
        """Add whatever `queue(stream)` puts on that stream, and return its last nodes."""
        stream, (nodes, count) = _capture_stream(), _handles(after)
        relaxed = _cu().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED.value
        call("cuStreamBeginCaptureToGraph", stream, self.handle, nodes, None, count, relaxed)
        try:
            queue(stream.value)
            last, edges = ctypes.POINTER(c_void_p)(), c_void_p()
            found = byref(c_int()), None, None, byref(last), byref(edges), byref(count)
            call("cuStreamGetCaptureInfo_v3", stream, *found)
            return last[: count.value]
        finally:
            call("cuStreamEndCapture", stream, byref(c_void_p()))

    def add_child(self, after: Sequence[Handle], queue: Any) -> list[Handle]:
        """The same as a nested graph, for a library that needs a capture all to itself."""
        stream, child = _capture_stream(), c_void_p()
        relaxed = _cu().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED.value
        call("cuStreamBeginCapture_v2", stream, relaxed)
        try:
            queue(stream.value)
        finally:
            call("cuStreamEndCapture", stream, byref(child))
        try:
            return [create("cuGraphAddChildGraphNode", self.handle, *_handles(after), child)]
        finally:
            call("cuGraphDestroy", child)  # the node has a copy

    def condition(self) -> Handle:
        """A value that kernels can set, and that one conditional node of this graph obeys."""
        context = c_void_p(gpu_scope().context)
        return create("cuGraphConditionalHandleCreate", self.handle, context, 0, 0)

    def add_conditional(
        self, after: Sequence[Handle], kind: str, condition: Handle, size: int
    ) -> tuple[list[Handle], list["Graph"]]:
        """A WHILE or SWITCH node, and its bodies, which are still empty."""
        params = _cu().CUgraphNodeParams()
        params.type, node = _cu().CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, params.conditional
        node.type = getattr(_cu().CUgraphConditionalNodeType, kind)
        node.handle, node.size, node.ctx = condition, size, gpu_scope().context
        added = create("cuGraphAddNode", self.handle, *_handles(after), c_void_p(params.getPtr()))
        return [added], [Graph(int(body)) for body in node.phGraph_out]


@per_gpu
def _capture_stream() -> c_void_p:
    return c_void_p(create("cuStreamCreate", _cu().CUstream_flags.CU_STREAM_NON_BLOCKING.value))


class Executable:
    """The graph that `fill(graph)` builds, ready to launch. It keeps its `memory` alive."""

    _handle = None

    def __init__(self, fill: Any, memory: object) -> None:
        self._destroy, self._memory = symbol("cuGraphExecDestroy"), memory
        graph = Graph(create("cuGraphCreate", 0))
        try:
            fill(graph)
            self._handle = c_void_p(create("cuGraphInstantiateWithFlags", graph.handle, c_uint64()))
        finally:
            call("cuGraphDestroy", graph.handle)
        self._launch = functools.partial(symbol("cuGraphLaunch"), self._handle, None)

    def run(self) -> None:
        if status := self._launch():
            fail("A graph launch", status)

    def __del__(self) -> None:
        if self._handle:  # the driver waits for launches in flight before it frees the graph
            self._destroy(self._handle)


def least_seconds(queue: Callable[[], None]) -> float:
    """The device's own time for what `queue` puts on the stream: the lesser of two runs, which
    follow a first so closely that the device never waits for the host."""
    events = [c_void_p(create("cuEventCreate", 0)) for _ in range(3)]
    try:
        for event in events:
            queue()
            call("cuEventRecord", event, None)
        call("cuEventSynchronize", events[-1])
        times = [c_float(), c_float()]
        for time, start, end in zip(times, events, events[1:]):
            call("cuEventElapsedTime", byref(time), start, end)
        return min(time.value for time in times) / 1000
    finally:
        for event in events:
            call("cuEventDestroy_v2", event)


def resources(function: Handle) -> tuple[int, int]:
    """A thread's registers, and the bytes that it keeps in memory for want of more."""
    values = {"NUM_REGS": c_int(), "LOCAL_SIZE_BYTES": c_int()}
    for name, value in values.items():
        attribute = getattr(_cu().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}").value
        call("cuFuncGetAttribute", byref(value), attribute, c_void_p(function))
    return values["NUM_REGS"].value, values["LOCAL_SIZE_BYTES"].value


def read_integer(address: int, size: int) -> int:
    """Wait for the queued work, and read an unsigned integer of `size` bytes."""
    call("cuMemcpyDtoH_v2", byref(value := c_uint64()), c_uint64(address), c_size_t(size))
    return value.value

"""Working on our GPU and stream, whichever the rest of the program has made current.

CUDA keeps a current context for each thread, and CuPy a current stream. Both belong to the program,
which may change them between any two calls and expects to find them as it left them.

Each thread has a selected GPU, which is the first unless a device has selected itself for a call.
The rest of the back end works on that one, and keeps its handles and memory `per_gpu`.
"""

import ctypes
import functools
import importlib
import os
import re
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from functrace.core.devices import device_named
from functrace.core.errors import DeviceError, located
from functrace.kernels.backends.cuda.probe import cuda_driver, gpu_architecture, gpu_ordinals

LEGACY_STREAM = 1  # CU_STREAM_LEGACY
_SUBNORMALS = "functrace.kernels.backends.cuda.eager.subnormals"
_Function = TypeVar("_Function", bound=Callable[..., Any])
_ALLOCATION_FAILED = re.compile(r"cudaErrorMemoryAllocation|_OUT_OF_MEMORY|_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    """Only CuPy's pool raises MemoryError. Other allocators, and libraries, give a status."""
    is_status = type(error).__module__.startswith("cupy") and _ALLOCATION_FAILED.search(str(error))
    return isinstance(error, MemoryError) or bool(is_status)


class _Thread(threading.local):
    outer: tuple[int, Any] | None = None  # inside the scope: the program's context and stream
    gpu = 0


selection = _Thread()


class GpuScope:
    """One GPU's primary context and default stream, with subnormal numbers kept."""

    def __init__(self, cupy: Any, driver: Any, ordinal: int = 0) -> None:
        self._ordinal, context = ordinal, ctypes.c_void_p()
        if status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal):
            causes = "It may be full, or reserved by another process; see nvidia-smi."
            raise DeviceError(f"The GPU cannot be opened (status {status}). {causes}")
        self.context, self.current_context = context.value, cupy.cuda.driver.ctxGetCurrent
        self._cupy, self._thread, self._stream = cupy, selection, cupy.cuda.Stream.null
        self._current_stream = cupy.cuda.get_current_stream
        if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):  # then null is another
            legacy = types.SimpleNamespace(__cuda_stream__=lambda: (0, LEGACY_STREAM))
            self._stream = cupy.cuda.Stream.from_external(legacy)

    def _switch(self, context: int | None, stream: Any) -> None:
        """CuPy has a current stream for each GPU, so ours must be current while that is set."""
        self._cupy.cuda.driver.ctxSetCurrent(self.context)
        stream.use()
        if context:  # a thread that had none keeps ours, as it would after any call to CuPy
            self._cupy.cuda.driver.ctxSetCurrent(context)

    def inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` in the scope."""
        thread = self._thread
        if thread.outer:
            return function(*args, **kwargs)
        outer = context, stream = self.current_context(), self._current_stream(self._ordinal)
        differs = context != self.context or stream is not self._stream
        try:
            thread.outer = outer
            if not differs:
                return function(*args, **kwargs)
            self._switch(self.context, self._stream)
            with self._stream:  # CuPy's own `with` blocks rewind to the top of its stack of streams
                return function(*args, **kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(located(f"The GPU's memory ran out: {self.held()}.")) from error
            raise
        finally:
            thread.outer = None
            if differs:
                self._switch(context, stream)

    def outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the program's own `function` as if the scope had not been entered."""
        if not (outer := self._thread.outer):
            return function(*args, **kwargs)
        try:
            self._thread.outer = None
            self._switch(*outer)
            return function(*args, **kwargs)
        finally:
            self._thread.outer = outer
            self._switch(self.context, self._stream)

    def held(self) -> str:
        """For an error: how much of the memory is taken, by this process or by others."""
        pool = self._cupy.get_default_memory_pool()
        free, total = self._cupy.cuda.Device().mem_info
        taken = pool.total_bytes() if pool.get_limit() else total - free
        return f"{taken:,} of its {pool.get_limit() or total:,} bytes are held"


_opened: dict[int, GpuScope] = {}
_opening = threading.Lock()


def gpu_scope() -> GpuScope:
    """That of the selected GPU."""
    return _opened.get(selection.gpu) or _open(selection.gpu)


def _open(gpu: int) -> GpuScope:
    cupy, ordinal = device_named("cuda").xp, gpu_ordinals()[gpu]
    if gpu and gpu_architecture(ordinal) != gpu_architecture():
        problem = f"GPU {ordinal} has another architecture than the first, for which code is made."
        raise DeviceError(located(problem, "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES."))
    with _opening:
        if gpu not in _opened:
            scope = GpuScope(cupy, cuda_driver(), ordinal)
            if not _opened:
                importlib.import_module(_SUBNORMALS).keep_while(selection)
            _opened[gpu] = scope
    return _opened[gpu]


def selecting(gpu: int, function: _Function) -> _Function:
    """`function`, run with that GPU selected. This alone does not touch the device."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if selection.gpu == gpu:
            return function(*args, **kwargs)
        before, selection.gpu, selection.outer = (selection.gpu, selection.outer), gpu, None
        try:
            return function(*args, **kwargs)
        finally:
            selection.gpu, selection.outer = before

    return cast(_Function, call)


def per_gpu(function: _Function) -> _Function:
    """As `functools.cache`, with separate results for each GPU that is selected."""
    cached = functools.cache(lambda gpu, *args: function(*args))
    return cast(_Function, functools.wraps(function)(lambda *args: cached(selection.gpu, *args)))


def on_gpu(function: _Function) -> _Function:
    """`function`, run in the selected `GpuScope`. All that uses CuPy or the driver must be."""
    return cast(_Function, lambda *args, **kwargs: gpu_scope().inside(function, *args, **kwargs))

"""Attention and convolution by cuDNN, where its Python front end is installed.

Each function returns None if cuDNN is absent, turned off, or has no plan for the problem. Plans are
made during compilation, since the size of their workspace is part of ours.
"""

import functools
import importlib
import importlib.util
import logging
import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.settings import config
from functrace.core.types import ArrayType, row_major_strides
from functrace.kernels.backends.cuda.library import tensor_cores
from functrace.kernels.backends.cuda.library.convolution import Convolution
from functrace.kernels.backends.cuda.parts import Capture, CudaKernel, Queue
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.backends.cuda.scope import on_gpu, per_gpu
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.attention_blocks import Options
from functrace.primitives.movement import move_axis, reshaped, zeros

_logger = logging.getLogger("functrace")
_lock = threading.RLock()  # guards the handle
_TYPE_NAMES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}
_MAX_WORKSPACE = 4  # times the size of the operands and results, for a convolution


@functools.cache
def _import_front_end() -> Any:
    """It would import PyTorch if that is installed, which takes seconds and is of no use here."""
    if "torch" in sys.modules or "cudnn" in sys.modules:
        return importlib.import_module("cudnn")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:  # whoever imports the front end later gets it whole
        for name in [name for name in sys.modules if name.split(".")[0] in ("torch", "cudnn")]:
            del sys.modules[name]


@per_gpu
def _library() -> tuple[Any, Any] | None:
    """The front end and a handle."""
    if why_cuda_is_unusable() or not importlib.util.find_spec("cudnn"):
        return None
    try:
        module = _import_front_end()
        return module, on_gpu(module.create_handle)()
    except (ImportError, OSError, RuntimeError) as error:
        _logger.warning("cuDNN is installed but unusable, so other kernels serve: %s", error)
        return None


class _Tensor(NamedTuple):
    """cuDNN's axes are `order`, whatever their order in memory."""

    type: ArrayType
    order: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # None for row-major


@dataclass(frozen=True)
class _Operation:
    """One node of a cuDNN graph: `method(*operands, **params)` gives the results."""

    method: str
    params: tuple[tuple[str, Any], ...]
    operands: tuple[_Tensor, ...]
    results: tuple[_Tensor, ...]


def _describe(module: Any, x: _Tensor) -> dict[str, Any]:
    strides = x.strides or row_major_strides(x.type.shape)
    return {
        "dim": [x.type.shape[axis] for axis in x.order],
        "stride": [strides[axis] for axis in x.order],
        "data_type": getattr(module.data_type, _TYPE_NAMES[x.type.dtype.name]),
    }


class _Plan(NamedTuple):
    workspace: int
    queue: Queue


@on_gpu
def _build(module: Any, handle: Any, operation: _Operation) -> _Plan:
    wide, io = module.data_type.FLOAT, _describe(module, operation.operands[0])["data_type"]
    types = {"io_data_type": io, "intermediate_data_type": wide, "compute_data_type": wide}
    graph = module.pygraph(handle=handle, **types)
    tensors = [graph.tensor(**_describe(module, x)) for x in operation.operands]
    made = getattr(graph, operation.method)(*tensors, **dict(operation.params))
    for tensor, x in zip(made if len(operation.results) > 1 else [made], operation.results):
        tensors.append(tensor.set_output(True))
        for name, value in _describe(module, x).items():
            getattr(tensor, f"set_{name}")(value)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([module.heur_mode.A])
    if operation.method.startswith("conv"):
        size = sum(x.type.size * 4 for x in operation.operands + operation.results)
        graph.deselect_workspace_greater_than(max(_MAX_WORKSPACE * size, 1 << 24))
    graph.check_support()
    graph.build_plans()

    def queue(addresses: Sequence[int], stream: int) -> None:
        with _lock:
            module.set_stream(handle, stream)
            graph.execute(dict(zip(tensors, addresses)), addresses[-1], handle=handle)
            module.set_stream(handle, 0)

    return _Plan(graph.get_workspace_size(), queue)


@per_gpu
def _plan(operation: _Operation) -> _Plan | None:
    module, handle = _library()  # type: ignore[misc]  # it was loaded before any plan
    try:
        with _lock:
            return _build(module, handle, operation)
    except (module.cudnnGraphNotSupportedError, RuntimeError) as error:
        _logger.info("cuDNN declined %s, so other kernels serve: %s", operation.method, error)
        return None


@dataclass(frozen=True)
class _CudnnKernel(CudaKernel):
    operation: _Operation
    workspace: int

    def __repr__(self) -> str:
        return f"cudnn.{self.operation.method}"

    def _on(self, layouts: Sequence[Layout | None]) -> _Operation:
        old = self.operation
        operands = [_with_layout(x, layout) for x, layout in zip(old.operands, layouts)]
        return _Operation(old.method, old.params, tuple(operands), old.results)

    def reads_layout(self, position: int, layout: Layout) -> bool:
        """Slices of a wider array suit attention, and change neither its plan nor its workspace."""
        x = self.operation.operands[position]
        strides = [s for s, length in zip(layout.strides, x.type.shape) if length > 1]
        in_order = strides == sorted(strides, reverse=True) and all(strides)
        is_sliced = self.operation.method.startswith("sdpa") and position < 3
        return is_sliced and in_order and tensor_cores.is_vectorizable(x.type, layout)

    def parts(self, layouts: Sequence[Layout | None]) -> list[Capture]:
        operation = self._on(layouts)
        offsets = [
            layout.offset * x.type.dtype.itemsize if layout else 0
            for x, layout in zip(operation.operands, layouts)
        ]

        def prepare() -> Queue:
            plan = _plan(operation)
            if plan is None or plan.workspace > self.workspace:
                problem = f"cuDNN cannot run {operation.method} on these operands."
                raise RuntimeError(f"{problem} Turn the setting `cudnn` off.")
            skips = [*offsets, *[0] * (len(operation.results) + 1)]
            return lambda starts, stream: plan.queue(list(map(sum, zip(starts, skips))), stream)

        return [Capture(prepare)]


def _with_layout(x: _Tensor, layout: Layout | None) -> _Tensor:
    """An axis of length 1 gets the stride that it would have if packed against the next."""
    if layout is None:
        return x
    strides, span = list(layout.strides), 1
    for axis in reversed(range(x.type.ndim)):
        strides[axis] = strides[axis] if x.type.shape[axis] > 1 else span
        span = strides[axis] * x.type.shape[axis]
    is_packed = strides == row_major_strides(x.type.shape)
    return x._replace(strides=None if is_packed else tuple(strides))


def _is_wanted() -> bool:
    """Where our kernels can use `wgmma` they match it, and are ready seconds sooner."""
    if config.deterministic:  # its gradients add in no fixed order
        return False
    if config.cudnn is None:
        return not tensor_cores.has_wgmma(dtypes.float16, "float32")
    return bool(config.cudnn)


def _run(
    method: str,
    operands: Sequence[Array],
    results: Sequence[ArrayType],
    order: Callable[[ArrayType], tuple[int, ...]],
    **params: Any,
) -> list[Array] | None:
    types = [x.type for x in operands]
    fits_its_indices = all(0 < type.size < 1 << 29 for type in (*types, *results))
    if not fits_its_indices or not _is_wanted() or not _library():
        return None
    tensors = (tuple(_Tensor(type, order(type)) for type in some) for some in (types, results))
    operation = _Operation(method, tuple(params.items()), *tensors)
    plan = _plan(operation)
    if plan is None:
        return None
    workspace = ArrayType((max(plan.workspace, 1),), dtypes.uint8)
    kernel = _CudnnKernel(operation, plan.workspace)
    return library_call(*operands, kernel=kernel, types=(*results, workspace))[:-1]


def _attention_order(type: ArrayType) -> tuple[int, ...]:
    return (0, 2, 1, 3) if type.dtype in dtypes.HALF else (0, 1, 2, 3)


def _attention_params(options: Options, query: Array, key: Array, others: Any) -> Any:
    """Only plain and causal attention go to cuDNN. Every query then sees some key."""
    is_plain = not others and options.left is None and options.right in (None, 0)
    suits = query.dtype in dtypes.HALF and query.shape[3] % 8 == 0 and 0 < options.scale < math.inf
    if not is_plain or not suits or min(query.shape[1], key.shape[1]) < tensor_cores.TILE:
        return None
    return {"attn_scale": options.scale, "use_causal_mask": options.right == 0}


def attention_forward(
    options: Options, *, query: Array, key: Array, value: Array, **others: Array
) -> list[Array] | None:
    if not (params := _attention_params(options, query, key, others)):
        return None
    batch, queries, heads, _ = query.shape
    per_row = ArrayType((batch, heads, queries), dtypes.float32)
    types = [query.type, per_row.with_shape((*per_row.shape, 1))]
    found = _run(
        "sdpa", [query, key, value], types, _attention_order, generate_stats=True, **params
    )
    return found and [found[0], zeros(per_row), reshaped(found[1], per_row.shape)]


def attention_backward(options: Options, *, bias_gradient: bool, **given: Array) -> Any:
    operands = [given.pop(name) for name in ("query", "key", "value", "output", "d_output")]
    shift, logsum = given.pop("shift"), given.pop("logsum")
    if not (params := _attention_params(options, operands[0], operands[1], given)):
        return None
    operands.append(reshaped(shift + logsum, (*shift.shape, 1)))
    types = [x.type for x in operands[:3]]
    return _run("sdpa_backward", operands, types, _attention_order, **params)


def _convolve(method: str, job: Convolution, operands: list[Array], type: ArrayType) -> Any:
    """Kernels are [features, *window, channels] here. Full float32 gains nothing from cuDNN."""
    if len(job.window) < 2 or type.dtype not in dtypes.HALF and job.precision == "float32":
        return None
    order = (0, type.ndim - 1, *range(1, type.ndim - 1))
    params = {"pre_padding": job.before, "post_padding": job.after}
    params |= {"stride": job.strides, "dilation": job.dilations}
    found = _run(method, operands, [type], lambda type: order, **params)
    return found and found[0]


def convolution_forward(job: Convolution, w: Array) -> Array | None:
    type = ArrayType((job.x.shape[0], *job.places, w.shape[-1]), w.dtype)
    return _convolve("conv_fprop", job, [job.x, move_axis(w, -1, 0)], type)


def convolution_kernel_gradient(job: Convolution, y: Array) -> Array | None:
    type = ArrayType((y.shape[-1], *job.window, job.channels), y.dtype)
    w = _convolve("conv_wgrad", job, [job.x, y], type)
    return None if w is None else move_axis(w, 0, -1)

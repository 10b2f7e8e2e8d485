"""Convolution and its kernel gradient as implicit GEMMs, which materialize no matrix of patches.

See `sources/convolution.cuh`.
"""

import math
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.rewriting import produced_by
from functrace.core.types import ArrayType, Shape, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.library import tensor_cores
from functrace.kernels.backends.cuda.library.tensor_cores import TILE, Tiling
from functrace.primitives import movement
from functrace.primitives.movement import Axes, move_axis, reshaped, slice_axis
from functrace.primitives.pointwise import bitcast, converted, ne, select
from functrace.primitives.reductions import sum_over
from functrace.primitives.windows import window_count

_AXES = 3
_PANEL_WIDTH = 128  # bytes
_MIN_PAIRS = 16  # of a channel and a feature in a group; with fewer, tiles are nearly all padding
_MIN_STEPS = 8  # that repay the writing of one more partial kernel gradient


class Convolution(NamedTuple):
    """A convolution of `x` [batch, *space, channels], with zeros around its spatial axes."""

    x: Array
    before: Axes
    after: Axes
    window: Shape
    strides: Axes
    dilations: Axes
    groups: int
    features: int  # of one group
    precision: str

    @property
    def channels(self) -> int:
        """Those of one group."""
        return self.x.shape[-1] // self.groups

    @property
    def places(self) -> Shape:
        lengths = map(sum, zip(self.x.shape[1:-1], self.before, self.after))
        return tuple(map(window_count, lengths, self.window, self.strides, self.dilations))

    @property
    def rows(self) -> int:
        return self.x.shape[0] * math.prod(self.places)

    @property
    def depth(self) -> int:
        return math.prod(self.window) * self.channels


def described(x: Array, window: Shape, features: int, **params: Any) -> Convolution | None:
    """The convolution, with any padding of `x` taken into it; None if it is empty or huge."""
    before = after = (0,) * len(window)
    if made := produced_by(x, movement.pad):
        batch, *space, channels = made.params["padding"]
        if not any((*batch, *channels, *(between for _, _, between in space))):
            x, (before, after, _) = made.operands[0], zip(*space)
    each = features // params["groups"]
    job = Convolution(x, before, after, window, features=each, **params)
    sizes_fit = x.size and each and 0 < job.rows < 1 << 30 and 0 < job.depth < 1 << 27
    return job if sizes_fit and len(window) <= _AXES else None


def suits_tiles(job: Convolution) -> bool:
    is_thin = job.groups > 1 and job.channels * job.features < _MIN_PAIRS
    return not is_thin and tensor_cores.has_tensor_cores(job.x.dtype)


def _grouped_chunks(x: Array, groups: int) -> Array:
    """`x`, with zeros that make each group along its last axis a multiple of 16 bytes."""
    split = tensor_cores.padded_to_vectors(
        reshaped(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    )
    return reshaped(split, (*x.shape[:-1], groups * split.shape[-1]))


def own_features(job: Convolution, x: Array) -> Array:
    """`x`, less the features that `in_chunks` added to its last axis."""
    groups, count = job.groups, job.features
    split = reshaped(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return reshaped(slice_axis(split, x.ndim, 0, count), (*x.shape[:-1], groups * count))


def in_chunks(job: Convolution, other: Array) -> tuple[Convolution, Array]:
    """Pads channels and features, as the kernels need. Features are the last axis of `other`."""
    other = _grouped_chunks(other, job.groups)
    features = other.shape[-1] // job.groups
    return job._replace(x=_grouped_chunks(job.x, job.groups), features=features), other


def macros_of(job: Convolution) -> dict[str, object]:
    per_axis = {
        "LENGTH": (job.x.shape[1:-1], 1),
        "PLACES": (job.places, 1),
        "TAPS": (job.window, 1),
        "STRIDE": (job.strides, 1),
        "DILATION": (job.dilations, 1),
        "BEFORE": (job.before, 0),
        "PADDED": ([bool(a or b) for a, b in zip(job.before, job.after)], False),
    }
    padded_size = math.prod(map(sum, zip(job.x.shape, (1, *job.before, 0), (0, *job.after, 0))))
    return {
        "BATCH": job.x.shape[0],
        "GROUPS": job.groups,
        "CHANNELS": job.channels,
        "FEATURES": job.features,
        "COPIES_ARE_SCATTERED": job.channels * job.x.dtype.itemsize < _PANEL_WIDTH // 2,
        "Offset": "int" if padded_size < 1 << 30 else "int64",
        **{
            f"{name}_{axis}": value
            for name, (values, blank) in per_axis.items()
            for axis, value in enumerate([*[blank] * (_AXES - len(values)), *values])
        },
    }


def _rounded(x: Array, precision: str) -> Array:
    """Tensor cores truncate float32 to TF32, which is biased. This rounds it to the nearest first,
    usually within the kernel that makes `x`."""
    if x.dtype != dtypes.float32 or precision == "float32":
        return x
    if made := produced_by(x, movement.concat):  # whose parts are stored by kernels of their own
        return movement.concat(
            *(_rounded(part, precision) for part in made.operands), **made.params
        )
    bits = bitcast(x, dtype=dtypes.uint32)
    bits = (bits + (bits >> 13 & 1) + 0xFFF) >> 13 << 13
    return select(ne(x, x), x, bitcast(bits, dtype=x.dtype))


def _squares(job: Convolution) -> int:
    return 2 if ceil_div(job.features, TILE) % 2 == 0 else 1


def _tiling(job: Convolution, rows: int, stages: int, tile_bytes: int) -> Tiling | None:
    """For a result with this many rows. Larger blocks read each tile fewer times."""
    squares = _squares(job)
    registers = 48 * squares + (32 if tensor_cores.has_wgmma(job.x.dtype, job.precision) else 64)
    tilings = [
        Tiling(warpgroups, stages, squares, stages * (warpgroups + squares) * tile_bytes, registers)
        for warpgroups in (2, 3, 1)
        if warpgroups <= ceil_div(rows, TILE)
    ]
    return tensor_cores.best_fit(tilings)


def _blocks(job: Convolution, rows: int, tiling: Tiling) -> int:
    across = ceil_div(job.features, TILE * tiling.squares)
    return job.groups * across * ceil_div(rows, TILE * tiling.warpgroups)


def forward(job: Convolution, w: Array) -> Array | None:
    is_shallow = job.depth * w.dtype.itemsize <= 2 * _PANEL_WIDTH
    tiling = _tiling(job, job.rows, 2 if is_shallow else 5 - _squares(job), TILE * _PANEL_WIDTH)
    if tiling is None:
        return None
    blocks, dtype = _blocks(job, job.rows, tiling), w.dtype
    name = "convolution_forward"
    kernel = tensor_cores.tiled_kernel(name, blocks, tiling, dtype, job.precision, macros_of(job))
    by_feature = reshaped(move_axis(w, -1, 0), (job.groups, job.features, job.depth))
    operands = {
        "input": reshaped(_rounded(job.x, job.precision), (job.x.size,)),
        "kernel": _rounded(by_feature, job.precision),
    }
    results = {"output": ArrayType((job.rows, job.groups, job.features), dtype)}
    (y,) = tensor_cores.run_tiled([kernel], operands, results)
    return reshaped(y, (job.x.shape[0], *job.places, w.shape[-1]))


def kernel_gradient(job: Convolution, y: Array) -> Array | None:
    tiling = _tiling(job, job.depth, 2, TILE * TILE * y.dtype.itemsize)
    if tiling is None:
        return None
    blocks, room = _blocks(job, job.depth, tiling), driver.limits().processors * tiling.resident
    split_k = max(min(room // blocks, job.rows // (TILE * _MIN_STEPS)), 1)
    macros, name = macros_of(job) | {"SHARES": split_k}, "convolution_kernel_gradient"
    kernel = tensor_cores.tiled_kernel(
        name, blocks * split_k, tiling, y.dtype, job.precision, macros
    )
    operands = {
        "input": reshaped(_rounded(job.x, job.precision), (job.x.size,)),
        "output": reshaped(_rounded(y, job.precision), (job.rows, job.groups, job.features)),
    }
    results = {"partial": ArrayType((split_k, job.depth, job.groups, job.features), dtypes.float32)}
    (partial,) = tensor_cores.run_tiled([kernel], operands, results)
    w = converted(sum_over(partial, [0]), y.dtype)
    return reshaped(w, (*job.window, job.channels, y.shape[-1]))

"""Attention and its gradients by our own tiled kernels. See `sources/attention.cuh`."""

import itertools
import math
from collections.abc import Mapping

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.rewriting import is_same, produced_by
from functrace.core.settings import config
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.library import tensor_cores
from functrace.kernels.backends.cuda.library.tensor_cores import TILE, TiledKernel, Tiling, View
from functrace.kernels.ir.plan import Layout
from functrace.primitives import movement
from functrace.primitives.attention_blocks import Options
from functrace.primitives.movement import reshaped, slice_axis
from functrace.primitives.pointwise import converted

_BY_ELEMENT = frozenset(["bias", "mask", "lengths", "shift", "logsum", "d_logsum", "d_bias"])
_MAX_LENGTH = 1 << 29  # sums of positions stay within an int32
_SECTION_BYTES = 16 << 20  # of the tiles that stream past blocks that run together
_STATISTICS = 3  # floats that the keys' kernel needs for each query

# For each kernel: the tiles that a warpgroup owns, its results, and its squares of scores.
_NEEDS = {"forward": (1, 1, 1), "query_gradient": (2, 1, 2), "key_gradient": (2, 2, 2)}


def _tiling(kind: str, length: int, query: Array) -> Tiling | None:
    """For a kernel whose warpgroups share `length` queries or keys."""
    owned, results, scores = _NEEDS[kind]
    across = ceil_div(query.shape[3], TILE)
    tile_bytes = across * TILE * TILE * query.dtype.itemsize
    squares = max(n for n in range(1, 4 // results + 1) if across % n == 0)
    stage_bytes = 2 * tile_bytes + (kind == "key_gradient") * _STATISTICS * TILE * 4
    held = results * squares + scores + (1 if query.dtype in dtypes.HALF else 2)
    registers = min(max(32 * held, 128), 256)
    tilings = [
        Tiling(groups, 2, squares, groups * owned * tile_bytes + 2 * stage_bytes, registers)
        for groups in ([1, 2] if length > TILE else [1])
    ]
    return tensor_cores.best_fit(tilings)


def _macros(options: Options, given: Mapping[str, Array]) -> tensor_cores.Macros:
    _, queries, heads, width = given["query"].shape
    _, keys, key_heads, _ = given["key"].shape
    return {
        "QUERIES": queries,
        "KEYS": keys,
        "HEADS": heads,
        "GROUP": heads // key_heads,
        "WIDTH": width,
        "LEFT": f"({queries if options.left is None else options.left})",
        "RIGHT": f"({keys if options.right is None else options.right})",
        "SCALE": f"(float){options.scale!r}",
        "FOLDS_SCALE": "bias" not in given and options.scale > 1e-30,
        "WIDE_BIAS": tensor_cores.widening(given.get("bias", given["query"]).dtype),
        **{
            f"HAS_{name.upper()}": name in given for name in ("bias", "mask", "lengths", "d_logsum")
        },
    }


def _kernel(
    kind: str, options: Options, given: Mapping[str, Array], bias_gradient: bool = False
) -> TiledKernel | None:
    own, streamed = (given[name] for name in ("query", "key")[:: -1 if "key" in kind else 1])
    batch, length, heads, width = own.shape
    tiling = _tiling(kind, length, given["query"])
    if tiling is None:
        return None
    pairs = batch * heads
    room = max(_SECTION_BYTES * pairs // (2 * streamed.size * own.dtype.itemsize), 1)
    section = max(n for n in range(1, min(room, pairs, 1024) + 1) if pairs % n == 0)
    blocks = (
        pairs * ceil_div(length, TILE * tiling.warpgroups) * ceil_div(width, TILE * tiling.squares)
    )
    macros = {**_macros(options, given), "SECTION": section, "HAS_D_BIAS": bias_gradient}
    name = f"attention_{kind}"
    return tensor_cores.tiled_kernel(name, blocks, tiling, own.dtype, options.precision, macros)


def _suits(options: Options, query: Array, key: Array) -> bool:
    sizes_fit = query.size and key.size and max(query.shape[1], key.shape[1]) < _MAX_LENGTH
    return bool(
        sizes_fit and math.isfinite(options.scale) and tensor_cores.has_tensor_cores(query.dtype)
    )


def _prepared(given: Mapping[str, Array]) -> dict[str, Array]:
    ready = {
        name: x if name in _BY_ELEMENT else tensor_cores.padded_to_vectors(x)
        for name, x in given.items()
    }
    if "bias" in given and given["bias"].dtype not in dtypes.HALF:
        ready["bias"] = converted(given["bias"], dtypes.float32)
    return ready


def forward(options: Options, **given: Array) -> list[Array] | None:
    if not _suits(options, given["query"], given["key"]):
        return None
    batch, queries, heads, width = given["query"].shape
    operands = _prepared(given)
    kernel = _kernel("forward", options, operands)
    if kernel is None:
        return None
    is_idle = queries <= TILE // 4 and kernel.blocks < driver.limits().processors
    if is_idle and given["query"].dtype == dtypes.float32:  # a few slow tiles, mostly of padding
        return None
    per_row = ArrayType((batch, heads, queries), dtypes.float32)
    results = {"output": operands["query"].type, "shift": per_row, "logsum": per_row}
    output, *statistics = tensor_cores.run_tiled(
        [kernel], operands, results, _BY_ELEMENT - set(results)
    )
    return [slice_axis(output, 3, 0, width), *statistics]


def _joined_views(inputs: Mapping[str, Array]) -> list[View]:
    """If the inputs were split from one projection, their gradients are about to be joined again.
    These views write them so at once."""
    flat = [produced_by(x, movement.reshape) for x in inputs.values()]
    cuts = [made and produced_by(made.operands[0], movement.slice_) for made in flat]
    wholes = [made.operands[0] for made in cuts if made]
    if len(wholes) < len(inputs) or not all(is_same(x, wholes[0]) for x in wholes):
        return []
    if len({x.shape[:2] for x in inputs.values()}) > 1:
        return []
    widths = [math.prod(x.shape[2:]) for x in inputs.values()]
    total, starts = sum(widths), itertools.accumulate(widths, initial=0)
    return [
        View(name, x.type, "gradients", Layout(start, (x.shape[1] * total, total), x.shape[3], 1))
        for (name, x), start in zip(inputs.items(), starts)
    ]


def _viewed(gradients: Array, view: View) -> Array:
    start, shape = view.layout.offset, view.type.shape
    return reshaped(slice_axis(gradients, 2, start, start + shape[2] * shape[3]), shape)


def backward(options: Options, *, bias_gradient: bool, **given: Array) -> list[Array] | None:
    if not _suits(options, given["query"], given["key"]):
        return None
    (batch, queries, heads, width), keys = given["query"].shape, given["key"].shape[1]
    # The gradient of a bias is added up atomically: in no fixed order, and slowly if it is small.
    if bias_gradient and (config.deterministic or given["bias"].shape[2:] != (queries, keys)):
        return None
    operands = _prepared(given)
    for_queries = _kernel("query_gradient", options, operands, bias_gradient)
    for_keys = _kernel("key_gradient", options, operands)
    if for_queries is None or for_keys is None:
        return None
    inputs = {f"d_{name}": operands[name] for name in ("query", "key", "value")}
    views = _joined_views(inputs)
    results = {name: x.type for name, x in inputs.items()}
    if views:
        shape = (batch, queries, views[0].layout.batch_strides[1])
        results = {"gradients": ArrayType(shape, given["query"].dtype)}
    if bias_gradient:
        results["d_bias"] = ArrayType(given["bias"].shape, dtypes.float32)
    tiles = (batch, heads, ceil_div(queries, TILE), _STATISTICS * TILE)
    results["statistics"] = ArrayType(tiles, dtypes.float32)
    *found, _ = tensor_cores.run_tiled(
        [for_queries, for_keys], operands, results, _BY_ELEMENT, views
    )
    d_bias = [converted(found.pop(), given["bias"].dtype)] if bias_gradient else []
    found = [_viewed(found[0], view) for view in views] or found
    return [slice_axis(x, 3, 0, width) for x in found] + d_bias

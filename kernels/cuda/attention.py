"""Attention and its gradients by our own tiled kernels. See `sources/attention.cuh`."""

import math
from collections.abc import Mapping

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType
from functrace.kernels.cuda import tiled
from functrace.kernels.cuda.mapping import ceil_div
from functrace.kernels.cuda.tiled import EDGE, TiledKernel, Tiling
from functrace.primitives.attention_blocks import Options
from functrace.primitives.movement import slice_axis
from functrace.primitives.pointwise import converted

_BY_ELEMENT = frozenset(["bias", "mask", "lengths", "shift", "logsum", "d_logsum"])
_LONGEST = 1 << 29  # sums of positions stay within an int32
_SECTION_BYTES = 16 << 20  # of the tiles that stream past blocks that run together
_STATISTICS = 3  # floats that the keys' kernel needs for each query

# For each kernel: the tiles that a team owns, its results, and the squares of scores that it holds.
_NEEDS = {"forward": (1, 1, 1), "query_gradient": (2, 1, 2), "key_gradient": (2, 2, 2)}


def _tiling(kind: str, length: int, query: Array) -> Tiling | None:
    """For a kernel whose teams share `length` queries or keys."""
    owned, results, scores = _NEEDS[kind]
    across = ceil_div(query.shape[3], EDGE)
    tile_bytes = across * EDGE * EDGE * query.dtype.itemsize
    squares = max(n for n in range(1, 4 // results + 1) if across % n == 0)
    stage_bytes = 2 * tile_bytes + (kind == "key_gradient") * _STATISTICS * EDGE * 4
    registers = max(
        32 * (results * squares + scores + (1 if query.dtype in dtypes.HALF else 3)), 128
    )
    return tiled.best_fit(
        [
            Tiling(
                teams, 2, squares, teams * owned * tile_bytes + 2 * stage_bytes, min(registers, 256)
            )
            for teams in ([2, 1] if length > EDGE else [1])
        ]
    )


def _macros(options: Options, given: Mapping[str, Array]) -> tiled.Macros:
    _, queries, heads, width = given["query"].shape
    _, keys, key_heads, _ = given["key"].shape
    is_plain = given["query"].dtype in dtypes.HALF and "bias" not in given
    return {
        "QUERIES": queries,
        "KEYS": keys,
        "HEADS": heads,
        "GROUP": heads // key_heads,
        "WIDTH": width,
        "LEFT": f"({queries if options.left is None else options.left})",
        "RIGHT": f"({keys if options.right is None else options.right})",
        "SCALE": f"(float){options.scale!r}",
        "FOLDS_SCALE": is_plain and options.scale > 1e-30,
        "WIDE_BIAS": tiled.widening(given.get("bias", given["query"]).dtype),
        **{f"HAS_{name.upper()}": name in given for name in sorted(_BY_ELEMENT)},
    }


def _kernel(kind: str, options: Options, given: Mapping[str, Array]) -> TiledKernel | None:
    own, streamed = (given[name] for name in ("query", "key")[:: -1 if "key" in kind else 1])
    batch, length, heads, width = own.shape
    tiling = _tiling(kind, length, given["query"])
    if tiling is None:
        return None
    pairs = batch * heads
    room = max(_SECTION_BYTES * pairs // (2 * streamed.size * own.dtype.itemsize), 1)
    section = max(n for n in range(1, min(room, pairs, 1024) + 1) if pairs % n == 0)
    blocks = pairs * ceil_div(length, EDGE * tiling.teams) * ceil_div(width, EDGE * tiling.squares)
    macros = {**_macros(options, given), "SECTION": section}
    name = f"attention_{kind}"
    return tiled.tiled_kernel(name, blocks, tiling, own.dtype, options.precision, macros)


def _suits(options: Options, query: Array, key: Array) -> bool:
    sizes_fit = query.size and key.size and max(query.shape[1], key.shape[1]) < _LONGEST
    return bool(sizes_fit and math.isfinite(options.scale) and tiled.has_tensor_cores(query.dtype))


def _prepared(given: Mapping[str, Array]) -> dict[str, Array]:
    ready = {name: x if name in _BY_ELEMENT else tiled.whole_chunks(x) for name, x in given.items()}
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
    per_row = ArrayType((batch, heads, queries), dtypes.float32)
    results = {"output": operands["query"].type, "shift": per_row, "logsum": per_row}
    output, *statistics = tiled.run_tiled([kernel], operands, results, _BY_ELEMENT - set(results))
    return [slice_axis(output, 3, 0, width), *statistics]


def backward(options: Options, *, bias_gradient: bool, **given: Array) -> list[Array] | None:
    if bias_gradient or not _suits(options, given["query"], given["key"]):
        return None
    batch, queries, heads, width = given["query"].shape
    operands = _prepared(given)
    for_queries = _kernel("query_gradient", options, operands)
    for_keys = _kernel("key_gradient", options, operands)
    if for_queries is None or for_keys is None:
        return None
    results = {f"d_{name}": operands[name].type for name in ("query", "key", "value")}
    tiles = (batch, heads, ceil_div(queries, EDGE), _STATISTICS * EDGE)
    results["statistics"] = ArrayType(tiles, dtypes.float32)
    *gradients, _ = tiled.run_tiled([for_queries, for_keys], operands, results, _BY_ELEMENT)
    return [slice_axis(x, 3, 0, width) for x in gradients]

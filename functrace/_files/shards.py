"""Sharded checkpoints: a folder with a safetensors file from each process, and an index of them.

docs/files.md specifies the index. Each save writes its files under new names, and then replaces the
index, so a reader finds the old checkpoint or the new one.
"""

import collections
import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from functrace._files import checkpoints
from functrace._files.leaves import sharding_for
from functrace._files.streams import created, unreadable
from functrace.core import dtypes, trees
from functrace.core.array import Array, Constant, to_device
from functrace.core.axes import Pattern, bindings, process_count, process_index
from functrace.core.constraints import at_hand
from functrace.core.devices import CPU
from functrace.core.errors import located
from functrace.core.sharded_array import Bounds, ShardedArray, bounds_of, index_of, placement_of
from functrace.core.types import ArrayType
from functrace.sharding._arrays import from_shards

VERSION, INDEX = 1, "index.json"
_FILE = re.compile(r"shards-[0-9a-f]{16}-\d+\.safetensors")


def _from_all(number: int, step: str) -> list[int]:
    """It also waits for every process."""
    if not bindings.world or process_count() == 1:
        return [number]
    every = np.empty((process_count(), 1), np.int64)
    bindings.world.exchange(Pattern("gather"), step, np.array([number], np.int64), every)
    return every.ravel().tolist()


@contextlib.contextmanager
def _together(step: str) -> Iterator[None]:
    """A step that raises in every process if it fails in any."""
    try:
        yield
    except Exception:
        _from_all(1, step)
        raise
    if failed := [rank for rank, flag in enumerate(_from_all(0, step)) if flag]:
        raise OSError(located(f"The processes {failed} failed while {step}.", "Nothing was saved."))


def _writers(x: ShardedArray) -> dict[Bounds, int]:
    """For each distinct shard, the first process that has it."""
    found: dict[Bounds, int] = {}
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        found.setdefault(bounds_of(index, x.shape), device.process_index)
    return found


def _tensor_name(leaf: int, piece: int) -> str:
    return f"{leaf}.{piece}"


def _divided(leaves: Mapping[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The index's entry for each leaf, and what this process writes."""
    entries, mine = [], {}
    for number, (name, x) in enumerate(leaves.items()):
        shape = getattr(x, "shape", ())
        whole = tuple((0, length) for length in shape)
        writers, held = {whole: 0}, {whole: x}
        if type(x) is ShardedArray and (process_count() == 1 or not x.is_fully_addressable):
            writers, held = _writers(x), dict(x.distinct_shards())
        for piece, (bounds, rank) in enumerate(writers.items()):
            if rank == process_index():
                mine[_tensor_name(number, piece)] = held[bounds]
        pieces = [{"process": rank, "bounds": bounds} for bounds, rank in writers.items()]
        entries.append({"name": name, "shape": shape, "pieces": pieces})
    return entries, mine


def is_checkpoint(path: str) -> bool:
    return os.path.isfile(os.path.join(path, INDEX))


def is_file_for_all(path: str) -> bool:
    """What the first process sees, so that all go the same way."""
    return bool(_from_all(os.path.isfile(path), "starting a checkpoint")[0])


def write_gathered(tree: Any, write: Callable[[Any], None]) -> None:
    """Every process calls this, and the first one writes. No folder replaces a file atomically."""

    def whole(x: Any) -> Any:
        x = at_hand(x) if type(x) is ShardedArray else x
        if process_index():
            return None
        return to_device(x, CPU) if type(x) is ShardedArray else x

    gathered = trees.map_leaves(whole, tree)
    with _together("writing a checkpoint"):
        if process_index() == 0:
            write(gathered)


def write_shards(path: str, leaves: Mapping[str, Any]) -> None:
    """Every process of the job calls this, with the same path on a file system that they share."""
    path, (entries, mine) = os.path.normpath(path), _divided(leaves)
    # A new checkpoint gets its name only when it is whole. The first process decides for all.
    drawn = _from_all(2 * secrets.randbits(60) + os.path.lexists(path), "starting a checkpoint")[0]
    folder = path if drawn % 2 else f"{path}.partial"
    files = [f"shards-{drawn:016x}-{rank}.safetensors" for rank in range(process_count())]
    index = json.dumps({"functrace": VERSION, "files": files, "leaves": entries})
    with _together("writing shards"):
        if os.path.isfile(folder):
            problem = f"{folder!r} is a file, which a sharded checkpoint cannot replace."
            raise FileExistsError(located(problem, "Leave out the format, or use another path."))
        os.makedirs(folder, exist_ok=True)
        with created(os.path.join(folder, files[process_index()])) as stream:
            checkpoints.write_safetensors(stream, mine)
    with _together("writing a checkpoint's index"):
        if process_index() == 0:
            if missing := sorted({*files} - {*os.listdir(folder)}):
                problem = f"The first process cannot see {missing} in {folder!r}."
                raise OSError(located(problem, "Save to a file system that all hosts share."))
            with created(os.path.join(folder, INDEX)) as stream:
                stream.write(index.encode())
            for name in filter(_FILE.fullmatch, {*os.listdir(folder)} - {*files}):
                os.remove(os.path.join(folder, name))
            if folder != path:
                os.rename(folder, path)


def _overlap(first: Bounds, second: Bounds) -> Bounds | None:
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return common if first == second or all(start < stop for start, stop in common) else None


def _within(part: Bounds, whole: Bounds) -> tuple[Any, ...]:
    return index_of(tuple((a - start, b - start) for (a, b), (start, _) in zip(part, whole)))


def _assembled(bounds: Bounds, pieces: Mapping[Bounds, Any]) -> Any:
    if bounds in pieces:
        return pieces[bounds]
    if (like := next(iter(pieces.values()), None)) is None:
        raise LookupError("a piece of an array is missing")
    shape, filled = tuple(stop - start for start, stop in bounds), 0
    values = np.empty(shape, dtypes.storage(like.dtype))
    for own, piece in pieces.items():
        if (common := _overlap(own, bounds)) is not None:
            data = (piece.buffer if isinstance(piece, Array) else piece)[_within(common, own)]
            values[_within(common, bounds)], filled = data, filled + data.size
    if filled != values.size:
        raise LookupError("the pieces of an array do not cover it")
    return Constant(values, like.type.with_shape(shape)) if isinstance(like, Array) else values


def _read_index(path: str) -> dict[str, Any]:
    try:
        with open(os.path.join(path, INDEX), "rb") as stream:
            index = json.load(stream)
    except FileNotFoundError:
        raise unreadable(path, f"it is a folder with no {INDEX}") from None
    if index["functrace"] > VERSION:
        reason = f"it has format version {index['functrace']}, and this release reads {VERSION}"
        raise unreadable(path, reason, "Upgrade functrace.")
    if not all(map(_FILE.fullmatch, index["files"])):
        raise LookupError("it names a file that is not a part of a checkpoint")
    return index


def _read(path: str, models: Mapping[str, Any]) -> dict[str, Any]:
    index, plans = _read_index(path), []
    needed: dict[str, set[str]] = collections.defaultdict(set)
    for number, entry in enumerate(index["leaves"]):
        shape, model = tuple(entry["shape"]), models.get(entry["name"])
        sharding = sharding_for(model) if getattr(model, "shape", None) == shape else None
        wanted = [tuple((0, length) for length in shape)]
        if sharding:
            wanted = placement_of(sharding.mesh, sharding.spec).bounds(shape)
        names: dict[Bounds, str] = {}
        for count, piece in enumerate(entry["pieces"]):
            bounds = tuple(map(tuple, piece["bounds"]))
            if not names and 0 in shape or any(_overlap(bounds, x) is not None for x in wanted):
                names[bounds] = _tensor_name(number, count)
                needed[index["files"][piece["process"]]].add(names[bounds])
        plans.append((entry["name"], shape, sharding, wanted, names))
    tensors, leaves = {}, {}
    for file, some in needed.items():
        tensors.update(checkpoints.read_safetensors(os.path.join(path, file), some))
    for name, shape, sharding, wanted, names in plans:
        pieces = {bounds: tensors.pop(key) for bounds, key in names.items()}
        parts = {bounds: _assembled(bounds, pieces) for bounds in set(wanted)}
        if sharding is None:
            (leaves[name],) = parts.values()
        else:
            leaves[name] = from_shards(shape, sharding, [_exactly(parts[x]) for x in wanted])
    return leaves


def _exactly(x: Any) -> Any:
    """64-bit values keep their width."""
    return Constant(x, ArrayType(x.shape, x.dtype)) if isinstance(x, np.ndarray) else x


def read_shards(path: str, models: Mapping[str, Any]) -> dict[str, Any]:
    """Each leaf by name. Of one whose model lies on a mesh, only this process's parts are read."""
    try:
        return _read(path, models)
    except (LookupError, json.JSONDecodeError) as error:
        raise unreadable(path, f"its {INDEX} is damaged ({error!r})") from None

"""The names of a pytree's leaves in a file, and putting stored leaves back into a pytree."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrace._files.checkpoints import METADATA, is_literal
from functrace._files.numpy_formats import RAW_BYTE
from functrace._files.streams import unreadable
from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.constraints import constrained, with_devices
from functrace.core.conversion import from_numpy
from functrace.core.devices import CPU, Device, current_device
from functrace.core.errors import located
from functrace.core.sharded_array import ShardedArray
from functrace.transforms.jit.sharded import sharding_of
from functrace.tree_util import keystr, tree_leaves_with_path

ROOT = "array"  # the name of a tree that is a single leaf
_SHOWN = 5


def named_leaves(tree: Any) -> dict[str, Any]:
    """Each leaf under its dotted path, as PyTorch names parameters: `layers.0.weight`."""
    try:
        pairs = tree_leaves_with_path(tree)
    except RecursionError:
        raise ValueError(located("The pytree contains itself, or is nested too deeply.")) from None
    dotted = [keystr(path, simple=True, separator=".") if path else ROOT for path, _ in pairs]
    # A key that is a file's name may hold lone surrogates, which UTF-8 lacks.
    dotted = [name.encode(errors="backslashreplace").decode() for name in dotted]
    uses = collections.Counter([METADATA, *dotted])
    named = {
        name if uses[name] == 1 else keystr(path): leaf for name, (path, leaf) in zip(dotted, pairs)
    }
    if len(named) != len(pairs) or METADATA in named:
        raise ValueError(located("Two leaves of the pytree have paths that print alike."))
    return named


def on_device(stored: Any, device: Device | None = None) -> Any:
    """Numbers from a file as an Array of their type. Text and narrow types stay as they are."""
    if isinstance(stored, np.ndarray) and stored.dtype in dtypes.NUMERIC - dtypes.NARROW:
        if stored.dtype == dtypes.bool_:  # compiled code relies on a boolean byte being 0 or 1
            stored = np.asarray(stored.view(np.uint8) != 0)
        stored = from_numpy(stored, stored.dtype, borrow=True)
    if isinstance(stored, ConcreteArray):
        return to_device(stored, device or current_device())
    return stored


def _described(x: Any) -> str:
    return f"a Python {type(x).__name__}" if is_literal(x) else f"{x.dtype.name}{list(x.shape)}"


def _typed_by(model: Any, stored: Any) -> Any:
    """What NumPy's formats leave open: that text was a string, and the type of raw bytes.

    16-bit floats become float32 if the model is that, which changes no value.
    """
    if getattr(stored, "dtype", None) in dtypes.HALF and not getattr(model, "weak_type", False):
        widens = getattr(model, "dtype", None) in {dtypes.float32}
        wider = stored if type(stored) is ShardedArray else np.asarray(stored)
        return wider.astype(np.float32) if widens else stored
    if not isinstance(stored, np.ndarray):
        return stored
    if isinstance(model, str) and stored.dtype.kind == "U" and not stored.shape:
        return stored.item()
    dtype = getattr(model, "dtype", None)
    is_narrow = isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.itemsize == 1
    return stored.view(dtype) if is_narrow and stored.dtype == RAW_BYTE else stored


def _fits(stored: Any, model: Any) -> bool:
    if isinstance(stored, str) or isinstance(model, str):
        return isinstance(stored, str) and isinstance(model, str)
    # A counter that starts as 0 is an array after one jitted step, so only firm types must agree.
    firm = all(not is_literal(x) and not getattr(x, "weak_type", False) for x in (stored, model))
    same_shape = getattr(stored, "shape", ()) == tuple(getattr(model, "shape", ()))
    return same_shape and (not firm or stored.dtype.name == model.dtype.name)


def sharding_for(model: Any) -> Any:
    """That of an array or a `ShapeDtypeStruct` of `like`, if it lies on several devices."""
    sharding = sharding_of(model)
    return sharding and with_devices(sharding)


def _in_place_of(model: Any, stored: Any) -> Any:
    if isinstance(model, (np.ndarray, np.generic)) and not is_literal(stored):
        values = np.array(stored, copy=True if isinstance(stored, Array) else None)
        return values[()] if isinstance(model, np.generic) else values
    if (sharding := sharding_for(model)) and not isinstance(stored, str):
        return constrained(
            stored if type(stored) is ShardedArray else on_device(stored, CPU), sharding
        )
    return on_device(stored, model.device if isinstance(model, ConcreteArray) else None)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def restored_like(like: Any, stored: Mapping[str, Any], file: str) -> Any:
    """The pytree `like`, with the stored leaf of the same name for each of its leaves."""
    models, differences = named_leaves(like), []
    stored = {name: _typed_by(models.get(name), x) for name, x in stored.items()}
    if missing := [name for name in models if name not in stored]:
        differences.append(f"The file lacks {_listed(missing)}.")
    if extra := [name for name in stored if name not in models]:
        differences.append(f"`like` lacks {_listed(extra)}.")
    for name, model in models.items():
        if not is_literal(model) and not (hasattr(model, "shape") and hasattr(model, "dtype")):
            problem = f"The leaf {name!r} of `like` is a {type(model).__name__}, not an array."
            raise TypeError(located(problem))
        if name in stored and not _fits(stored[name], model):
            found, wanted = _described(stored[name]), _described(model)
            differences.append(f"{name!r} is {found} in the file, but {wanted} in `like`.")
    if differences:
        raise unreadable(file, "it does not match `like`", *differences[:_SHOWN])
    leaves = [_in_place_of(model, stored[name]) for name, model in models.items()]
    return trees.flatten(like)[1].unflatten(leaves)

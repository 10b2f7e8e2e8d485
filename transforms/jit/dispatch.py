"""The dispatch fast path, for jit cache hits. It is all the overhead that such a call has.

A call's key is its settings, static arguments and structure, and the device and type of each array.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import CONCRETE, Array, ConcreteArray, Constant, to_device
from functrace.core.conversion import dtype_and_weakness, from_numpy, scalar
from functrace.core.identities import identity_of
from functrace.core.primitive import require_concrete
from functrace.core.settings import config
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.transforms.staging import Staged, argument_array

if TYPE_CHECKING:
    from functrace.kernels.runtime.executable import Executable

_PYTHON_FLOAT = ArrayType((), dtypes.float64, True)
_NEVER_NODES = CONCRETE | {np.ndarray, float, int, bool}


def includes(chosen: frozenset[int | str], place: int | str, count: int) -> bool:
    """Whether an argument's position, counted from either end, or its keyword is `chosen`."""
    return place in chosen or type(place) is int and place - count in chosen


def dynamic(
    args: Sequence[Any], kwargs: dict[str, Any], static: frozenset[int | str], key: list[Hashable]
) -> list[Any]:
    """The arguments that are not static, in the order that they flatten. The rest join `key`."""
    values, count = [], len(args)
    place: Any
    for place, value in (*enumerate(args), *sorted(kwargs.items())) if kwargs else enumerate(args):
        key.append(place)
        if static and includes(static, place, count):
            key.append(identity_of(value))
        else:
            values.append(value)
    return values


def borrowed(x: np.ndarray) -> Constant:
    """A NumPy argument needs no copy if it is only read during the call."""
    return from_numpy(x, dtype_and_weakness(x)[0], borrow=True)


def _as_argument(x: Any) -> Array:
    if type(x) is np.ndarray:
        return borrowed(x)
    if type(x) is float:
        return Constant(np.array(x), _PYTHON_FLOAT)
    return scalar(x, dtypes.default_int(), True) if type(x) is int else argument_array(x, str)


def leaf_arrays(values: Sequence[Any]) -> tuple[Sequence[Array], Tree | None]:
    """The leaves of some arguments as arrays, and their structure unless each is a plain leaf."""
    tree = None
    for x in values:
        if type(x) not in _NEVER_NODES:
            values, tree = trees.flatten(values)
            break
    return [x if type(x) in CONCRETE else _as_argument(x) for x in values], tree


class Ready:
    """An executable, with all else that calls need whose arrays are like `arguments`."""

    __slots__ = ("_captures", "_device", "_misplaced", "execute", "has_more", "unflatten")

    def __init__(
        self, executable: "Executable", staged: Staged, arguments: Sequence[ConcreteArray]
    ) -> None:
        self._device = device = executable.device
        self.execute = executable.__call__
        with config.override("transfer_guard", "allow"):  # these are a part of the program
            self._captures = [to_device(require_concrete(x), device) for x in staged.captures]
        self.unflatten = None if staged.tree.is_leaf() else staged.tree.builder()
        # Equal scalars may share one `Constant`, which a donation must not delete.
        converts = executable.reuses or config.guards_uploads
        self._misplaced = [
            position
            for position, x in enumerate(arguments, len(staged.captures))
            if x.device is not device or type(x) is Constant and converts
        ]
        self.has_more = bool(self._captures or self._misplaced)  # to do before each call

    def run(self, arguments: Sequence[Any]) -> Any:
        if self.has_more:
            arguments = [*self._captures, *arguments]
            for position in self._misplaced:
                arguments[position] = to_device(arguments[position], self._device)
        results = self.execute(arguments)
        return results[0] if self.unflatten is None else self.unflatten(results)

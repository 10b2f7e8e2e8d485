"""An objective as a program on one vector, so that a compiled solve can be found again.

As with loops outside jit, the function is traced at every call, since only that shows whether what
it closes over has changed. The solver round it is traced and compiled once for each program.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array, is_array_like
from functrace.core.errors import located
from functrace.core.program import Program
from functrace.core.structural_keys import structure_of
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.primitives.operators import cast
from functrace.transforms.autodiff.api import value_and_grad
from functrace.transforms.batching.api import vmap
from functrace.transforms.control_flow.callbacks import io_callback
from functrace.transforms.flags import flagged, spread
from functrace.transforms.jit.api import jit
from functrace.transforms.staging import Staged, argument_arrays, name_of, stage


@dataclass(frozen=True)
class Objective:
    """Equal objectives compute the same, so they can share a compiled solver."""

    structure: Hashable
    program: Program = field(compare=False)

    def _run(self, data: Sequence[Array], x: Array) -> list[Array]:
        # A Python float is an input in double precision, which a transform may have narrowed.
        pairs = zip(argument_arrays([*data, x], lambda _: "args"), self.program.input_types)
        return interpret(self.program, [cast(a, type.dtype, type.weak_type) for a, type in pairs])

    def value(self, data: Sequence[Array], x: Array) -> Array:
        return self._run(data, x)[0]

    def values(self, data: Sequence[Array], x: Array) -> Array:
        """The value of a vector, or of each row of a matrix."""
        return self.value(data, x) if x.ndim == 1 else vmap(lambda x: self.value(data, x))(x)

    def value_and_gradient(self, data: Sequence[Array], x: Array) -> tuple[Array, Array]:
        if len(self.program.outputs) == 1:
            return value_and_grad(self.value, 1)(data, x)
        value, gradient = self._run(data, x)
        return value, gradient


@dataclass(frozen=True)
class BlackBox:
    """An objective that Python runs: `evaluate(data, rows)` gives the value of each row."""

    evaluate: Callable[..., Any]

    def values(self, data: Sequence[Array], x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        values = io_callback(self.evaluate, ArrayType(rows.shape[:1], x.dtype), data, rows)
        return values.reshape(x.shape[:-1])


@functools.lru_cache(maxsize=128)
def compiled(
    solver: Callable[..., Any], objective: Objective | BlackBox, *options: Hashable
) -> Any:
    """`solver` under jit, with the objective and the options as its first arguments."""
    return jit(functools.partial(solver, objective, *options))


def _has_custom_rules(program: Program) -> bool:
    return any(
        "rule" in equation.params or any(map(_has_custom_rules, equation.bodies()))
        for equation in program.equations
    )


def trace_objective(
    fun: Callable[..., Any], args: Any, x: Array, unravel: Callable[[Array], Any], gradient: bool
) -> tuple[Objective, list[Array]]:
    """`fun(unravel(x), *args)`, and its data: the arrays and floats in `args` and in closures."""
    if not callable(fun):
        raise TypeError(located(f"fun must be a function, not a {type(fun).__name__}."))
    leaves, tree = trees.flatten(args if isinstance(args, tuple) else (args,))
    is_data = [is_array_like(leaf) and not isinstance(leaf, int) for leaf in leaves]
    data = argument_arrays(flagged(leaves, is_data), lambda _: "args")

    def value_at(x: Array, *data: Array) -> Array:
        given = [old if new is None else new for old, new in zip(leaves, spread(data, is_data))]
        result = fun(unravel(x), *tree.unflatten(given))
        value = as_array(result) if is_array_like(result) else None
        if value is None or value.size != 1 or value.dtype in dtypes.COMPLEX:
            found = f"a {type(result).__name__}" if value is None else value.type
            raise TypeError(located(f"fun must return one real number, not {found}."))
        return value.reshape(()).astype(x.dtype)

    def staged(function: Callable[..., Any]) -> Staged:
        return stage(
            lambda *inputs: function(inputs[-1], *inputs[:-1]),
            [array.type for array in (*data, x)],
            f"minimize of `{name_of(fun)}`",
            lambda position: "x0" if position == len(data) else "args",
        )

    program, captures, _ = staged(value_at)
    if gradient and _has_custom_rules(program):  # the structure of a value does not show these
        program, captures, _ = staged(value_and_grad(value_at))
    return Objective(structure_of(program), program), [*captures, *data]

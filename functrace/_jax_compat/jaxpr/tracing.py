"""Tracing a function to a closed jaxpr."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from functrace._jax_compat.jaxpr.ir import ClosedJaxpr
from functrace._jax_compat.jaxpr.view import view
from functrace.core import trees
from functrace.core.array import Array, ConcreteArray
from functrace.core.axes import mapping_over
from functrace.core.errors import user_source
from functrace.core.float0 import is_float0
from functrace.core.program import Equation, Program, reader_counts
from functrace.core.tracing import Embedded, constant
from functrace.primitives.operators import is_wide_scalar, narrowed
from functrace.primitives.pointwise import convert, converted
from functrace.transforms.abstract import result_shapes, stage_abstractly
from functrace.transforms.staging import Staged, name_of
from functrace.transforms.wrappers import transform, transform_of


def with_narrow_scalars(program: Program) -> Program:
    """A Python float enters a jitted function in double precision. If all that happens to it there
    is rounding to the default width, then this equal program takes it rounded, as JAX's would."""

    def build() -> Program:
        readers = reader_counts(program)
        roundings = {
            e.operands[0]: e.results[0]
            for e in program.equations
            if e.primitive is convert
            and e.operands[0] in wide
            and readers[e.operands[0]] == 1
            and e.results[0].type is e.operands[0].type.as_seen
        }
        inputs = tuple(roundings.get(var, var) for var in program.inputs)
        rest = (e for e in program.equations if roundings.keys().isdisjoint(e.operands))
        return Program(inputs, tuple(rest), program.outputs)

    wide = {var for var in program.inputs if is_wide_scalar(var.type)}
    return program.derive("narrow scalars", build) if wide else program


def close_staged(staged: Staged) -> ClosedJaxpr:
    """The closed jaxpr of what jit has traced."""
    program, captures, _ = staged
    narrow = with_narrow_scalars(program)
    return close(
        narrow, [converted(x, v.type.dtype, x.weak_type) for x, v in zip(captures, narrow.inputs)]
    )


def close(
    program: Program, captures: Sequence[Array], captures_scalars: bool = False, **options: Any
) -> ClosedJaxpr:
    """The closed jaxpr of a trace. Unless that `captures_scalars`, a scalar is a literal there,
    whatever device holds it."""
    pairs = list(zip(program.inputs, captures))
    known = () if captures_scalars else pairs
    scalars = {var: x for var, x in known if isinstance(x, ConcreteArray) and not x.ndim}
    if scalars:
        embedded = [
            Equation(constant, (), (var,), {"value": Embedded(x)}, user_source())
            for var, x in scalars.items()
        ]
        inputs = tuple(var for var in program.inputs if var not in scalars)
        program = Program(inputs, (*embedded, *program.equations), program.outputs)
    # A traced Python float is shown at the default width, which it keeps in a loop's carry.
    consts = [narrowed(x) for var, x in pairs if var not in scalars]
    return ClosedJaxpr(view(program, len(consts), **options), consts)


@transform
def make_jaxpr(
    fun: Callable[..., Any],
    static_argnums: int | Sequence[int] = (),
    return_shape: bool = False,
    *,
    axis_env: Sequence[tuple[Hashable, int]] | None = None,
) -> Callable[..., Any]:
    """A function that returns the closed program that `fun` traces to.

    That prints as functrace's own IR, which is its `.program`. Its `.jaxpr` has equations over
    JAX's primitives, and its `.consts` are the arrays that `fun` closes over. `axis_env` gives the
    name and the size of each axis that collectives may use. The arguments at `static_argnums` are
    not traced. With `return_shape`, the shapes and types of the result come too.
    """
    static = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)

    @transform_of(fun)
    def make_program(*args: Any, **kwargs: Any) -> Any:
        float0_outputs: set[int] = set()

        @functools.wraps(fun, assigned=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = fun(*args, **kwargs)
            float0_outputs.update(i for i, x in enumerate(trees.leaves(result)) if is_float0(x))
            return result

        watched.__name__ = name_of(fun)
        with contextlib.ExitStack() as axes:
            for name, size in axis_env or ():
                axes.enter_context(mapping_over(name, size))
            staged = stage_abstractly("make_jaxpr", watched, args, kwargs, static)
        result = close(
            staged.program, staged.captures, True, float0_outputs=frozenset(float0_outputs)
        )
        return (result, result_shapes(staged)) if return_shape else result

    return make_program

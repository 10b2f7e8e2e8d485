"""`sparsify`: an interpreter that runs a program written for dense arrays on sparse ones."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from functrace import lax, tree_util
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.experimental.sparse import _shapes
from functrace.experimental.sparse._arrays import BCOO, BCSR, JAXSparse
from functrace.experimental.sparse._compressed import from_bcoo, to_bcoo
from functrace.experimental.sparse._conversion import bcoo_todense, densify
from functrace.experimental.sparse._elementwise import apply_pointwise, refuse
from functrace.experimental.sparse._entries import with_device_arrays
from functrace.experimental.sparse._indexing import gathered, sliced
from functrace.experimental.sparse._products import bcoo_dot_general, broadcast_sparse
from functrace.primitives import calls, control, elementary, indexed, moments, movement, reductions
from functrace.primitives.matmul import matmul
from functrace.transforms import staging
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["bcoo_gather", "sparsify"]


def _matmul(a: Any, b: Any, *, precision: str) -> Any:
    batch = range(a.ndim - 2)
    axes = ([a.ndim - 1], [a.ndim - 2]), (batch, batch)
    return bcoo_dot_general(a, b, dimension_numbers=axes, precision=precision)


def _reduce(x: BCOO, *, op: str, axes: Sequence[int]) -> Any:
    if op != "add":
        refuse(f"reduce by {op}", "the only reduction is the sum")
    total = _shapes.bcoo_reduce_sum(x, axes=axes)
    return total if total.ndim else bcoo_todense(total)


def _moment(divisor: Any, *parts: Any, axes: Sequence[int], power: int, root: bool) -> Any:
    if isinstance(divisor, BCOO) or not all(isinstance(x, BCOO) for x in parts):
        refuse("mean or norm", "only the summed values may be sparse")
    total = functools.reduce(operator.add, (x if power == 1 else x * x for x in parts))
    mean = _reduce(total, op="add", axes=axes) / divisor
    return sparsify(elementary.sqrt)(mean) if root else mean


def _concat(*parts: Any, axis: int) -> BCOO:
    if not all(isinstance(x, BCOO) for x in parts):
        refuse("concatenate", "some are dense")
    return _shapes.bcoo_concatenate(parts, dimension=axis)


def _split(x: BCOO, *, axis: int, sizes: Sequence[int]) -> list[BCOO]:
    return [
        sliced(
            x,
            movement.replaced([0] * x.ndim, axis, end - size),
            [1] * x.ndim,
            movement.replaced(x.shape, axis, size),
        )
        for end, size in zip(itertools.accumulate(sizes), sizes)
    ]


def _gather(x: Any, *indices: Any) -> BCOO:
    if any(isinstance(index, BCOO) for index in indices):
        refuse("gather", "an index is sparse")
    return gathered(x, *indices)


def _run(program: Program, operands: Sequence[Any]) -> list[Any]:
    return interpret(program, operands, _step)


def _without_promises(values: Sequence[Any]) -> list[Any]:
    """The flags are static, so they could differ between branches, or between steps of a loop."""
    return [BCOO((x.data, x.indices), shape=x.shape) if isinstance(x, BCOO) else x for x in values]


def _cond(index: Any, *operands: Any, branches: Sequence[Program]) -> list[Any]:
    run = lambda branch: _without_promises(_run(branch, operands))
    index = bcoo_todense(index) if isinstance(index, BCOO) else index
    return lax.switch(index, [functools.partial(run, branch) for branch in branches])


def _while(*operands: Any, test: Program, body: Program, fixed: int) -> list[Any]:
    constants, carries, _ = control.loop_operands(operands, fixed)
    return lax.while_loop(
        lambda state: _run(test, constants + state)[0],
        lambda state: _without_promises(_run(body, constants + state)),
        _without_promises(carries),
    )


def _scan(
    *operands: Any, body: Program, fixed: int, carries: int, length: int, reverse: bool
) -> list[Any]:
    constants, initial, sequences = control.loop_operands(operands, fixed, carries)

    def step(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _run(body, constants + state + slices)
        return _without_promises(results[:carries]), results[carries:]

    final, emitted = lax.scan(step, _without_promises(initial), sequences, length, reverse)
    return final + emitted


@custom_jvp
def _not_differentiable(x: Array) -> Array:
    return x


@_not_differentiable.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    refuse("custom_jvp or custom_vjp", "its derivative rule is written for dense arrays")


def _custom_call(*operands: Any, body: Program, **params: Any) -> list[Any]:
    """The body gives the value. Its derivative might differ from the rule's, so is refused."""
    return _run(body, tree_util.tree_map(_not_differentiable, list(operands)))


_RULES: dict[Primitive, Callable[..., Any]] = {
    densify: bcoo_todense,
    matmul: _matmul,
    reductions.reduce: _reduce,
    moments.moment: _moment,
    movement.broadcast: broadcast_sparse,
    movement.concat: _concat,
    movement.flip: lambda x, *, axes: _shapes.bcoo_rev(x, axes),
    movement.reshape: lambda x, *, shape: _shapes.bcoo_reshape(x, new_sizes=shape),
    movement.slice_: sliced,
    movement.split: _split,
    movement.transpose: lambda x, *, axes: _shapes.bcoo_transpose(x, permutation=axes),
    indexed.gather: _gather,
    control.cond: _cond,
    control.while_: _while,
    control.scan: _scan,
    calls.compiled_call: lambda *operands, body, **params: _run(body, operands),
    calls.checkpoint_call: lambda *operands, body, **params: _run(body, operands),
    calls.custom_call: _custom_call,
}


def _step(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if not any(isinstance(x, BCOO) for x in operands):
        return primitive.apply(operands, params)
    if primitive in _RULES:
        return primitive.listed(_RULES[primitive](*operands, **params))
    if not primitive.pointwise:
        refuse(primitive.name, "it has no sparse rule")
    return [apply_pointwise(primitive, *operands, **params)]


def sparsify(f: Callable[..., Any], use_tracer: bool = False) -> Callable[..., Any]:
    """A version of `f`, written for dense arrays, that also takes BCOO and BCSR arguments.

    Results stay sparse where they can. An operation that would turn the zeros into something else
    raises; apply `todense` first if that is wanted. `use_tracer` changes nothing.
    """
    if not callable(f):
        raise TypeError(located(f"sparsify needs a function, not {type(f).__name__}."))

    @functools.wraps(f)
    def sparsified(*args: Any, **kwargs: Any) -> Any:
        is_sparse = lambda x: isinstance(x, JAXSparse)
        leaves, tree = tree_util.tree_flatten((args, kwargs), is_sparse)
        given = with_device_arrays(list(filter(is_sparse, leaves)))

        def flat(*inputs: Array) -> Any:
            stand_ins = iter(inputs)
            args, kwargs = tree.unflatten([next(stand_ins) if is_sparse(x) else x for x in leaves])
            return f(*args, **kwargs)

        types = [ArrayType(x.shape, x.dtype, x.data.weak_type) for x in given]
        staged = staging.stage(flat, types, f"sparsify of `{staging.name_of(f)}`")
        converted = list(map(to_bcoo, given))

        def in_given_format(x: Any) -> Any:
            if not isinstance(x, BCOO):
                return x
            for original, own in zip(given, converted):
                if x.indices is own.indices:
                    return original.with_data(x.data)
            compressed = x.n_sparse == 2 and all(isinstance(y, BCSR) for y in given)
            return from_bcoo(x) if compressed else x

        results = _run(staged.program, [*staged.captures, *converted])
        return staged.tree.unflatten(list(map(in_given_format, results)))

    return sparsified


def bcoo_gather(
    operand: BCOO, start_indices: Any, dimension_numbers: Any, slice_sizes: Any, **options: Any
) -> BCOO:
    """`lax.gather` of a BCOO array. A fill value other than zero is refused."""
    return sparsify(lax.gather)(operand, start_indices, dimension_numbers, slice_sizes, **options)

"""Einstein summation. opt_einsum orders the operands, and each pair is one matrix product."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import opt_einsum

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.core.types import Shape
from functrace.numpy._arguments import refuse_out
from functrace.primitives.matmul import contract
from functrace.primitives.movement import permuted, reshaped, slice_axis
from functrace.primitives.operators import multiply, promote
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import reduced

__all__ = ["einsum", "einsum_path"]


class _Term(NamedTuple):
    """An array with a letter for each axis."""

    array: Array
    labels: str

    def axes(self, labels: Sequence[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def without(self, labels: Collection[str]) -> str:
        return "".join(label for label in self.labels if label not in labels)


class _Plan(NamedTuple):
    inputs: list[str]
    output: str
    lengths: dict[str, int]
    path: Sequence[Sequence[int]]  # each step removes these operands and appends their product


def _subscripts_and_operands(first: Any, rest: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if isinstance(first, str):
        return first, rest
    return opt_einsum.parser.convert_interleaved_input([first, *rest])


def _strategy(optimize: Any) -> Any:
    """opt_einsum's form of `optimize`, made hashable."""
    if isinstance(optimize, (list, tuple)):
        return tuple(tuple(step) for step in optimize if step != "einsum_path")
    return "optimal" if optimize is True else optimize


def _label_lengths(inputs: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for position, (labels, shape) in enumerate(zip(inputs, shapes)):
        if len(labels) != len(shape):
            problem = f"einsum's operand {position} has shape {shape}, but subscripts {labels!r}."
            raise ShapeError(located(problem, "Give one letter for each axis, or use '...'."))
        for label, length in zip(labels, shape):
            known = lengths.get(label, 1)
            clashes = length != known and 1 not in (length, known)
            if clashes or length != shape[labels.index(label)]:
                problem = f"einsum's subscript {label!r} stands for lengths {known} and {length}."
                raise ShapeError(located(problem, f"The operands have shapes {list(shapes)}."))
            lengths[label] = length if known == 1 else known
    return lengths


@functools.lru_cache(maxsize=1024)
def _plan(subscripts: str, shapes: tuple[Shape, ...], strategy: Any) -> _Plan:
    try:
        joined, output, _ = opt_einsum.parser.parse_einsum_input([subscripts, *shapes], True)
    except (ValueError, IndexError) as error:
        problem = f"einsum's subscripts {subscripts!r} do not suit shapes {list(shapes)}."
        raise ShapeError(located(problem, str(error))) from None
    inputs = joined.split(",")
    lengths = _label_lengths(inputs, shapes)
    if len(inputs) <= 2:
        return _Plan(inputs, output, lengths, [range(len(inputs))])
    equation = f"{joined}->{output}"
    # The order of the products changes no shape, so any length serves for a symbolic one.
    sizes = [tuple(n if isinstance(n, int) else 8 for n in shape) for shape in shapes]
    path, _ = opt_einsum.contract_path(equation, *sizes, shapes=True, optimize=strategy)
    return _Plan(inputs, output, lengths, path)


def _with_distinct_labels(term: _Term, lengths: dict[str, int]) -> _Term:
    """Drop the axes that broadcast, and take the diagonal wherever a label repeats."""
    x, labels = term
    kept = [axis for axis, label in enumerate(labels) if x.shape[axis] == lengths[label]]
    x, labels = reshaped(x, [x.shape[axis] for axis in kept]), "".join(labels[i] for i in kept)
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair, length = (labels.index(label), labels.rindex(label)), lengths[label]
            rest = [axis for axis in range(x.ndim) if axis not in pair]
            flat = reshaped(permuted(x, (*rest, *pair)), (*(x.shape[i] for i in rest), length**2))
            x = slice_axis(flat, len(rest), 0, length**2, length + 1)
            labels = "".join(labels[axis] for axis in rest) + label
    return _Term(x, labels)


def _summed_down_to(term: _Term, needed: Collection[str]) -> _Term:
    unneeded = term.without(needed)
    op = "or" if term.array.dtype in dtypes.BOOL else "add"
    return _Term(reduced(term.array, op, term.axes(unneeded)), term.without(unneeded))


def _aligned(term: _Term, labels: str) -> Array:
    """The array with its axes in the order of `labels`, and length 1 for those that it lacks."""
    lengths = dict(zip(term.labels, term.array.shape))
    ordered = permuted(term.array, term.axes([label for label in labels if label in lengths]))
    return reshaped(ordered, [lengths.get(label, 1) for label in labels])


def _product(a: _Term, b: _Term, needed: str, precision: Any, custom: Any) -> _Term:
    """Multiply two terms and sum over the labels not `needed`, whose order is the one preferred."""
    a, b = _summed_down_to(a, needed + b.labels), _summed_down_to(b, needed + a.labels)
    summed = a.without(needed)
    order = "".join(label for label in dict.fromkeys(needed) if label in a.labels + b.labels)
    if custom:
        batch = "".join(label for label in order if label in a.labels and label in b.labels)
        # JAX's order of operands, since a quantized product treats its two differently.
        if batch + a.without(b.labels) + b.without(a.labels) != order:
            a, b = b, a
        numbers = [(tuple(a.axes(labels)), tuple(b.axes(labels))) for labels in (summed, batch)]
        product = custom(a.array, b.array, tuple(numbers), precision)
        return _Term(product, batch + a.without(b.labels) + b.without(a.labels))
    if not summed:
        return _Term(multiply(_aligned(a, order), _aligned(b, order)), order)
    if order and order[-1] not in b.labels:  # the other way round may save a transpose
        a, b = b, a
    batch = "".join(label for label in order if label in a.labels and label in b.labels)
    product = contract(
        a.array,
        b.array,
        (a.axes(summed), b.axes(summed)),
        (a.axes(batch), b.axes(batch)),
        precision,
    )
    return _Term(product, batch + a.without(b.labels) + b.without(a.labels))


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: Any = None,
    _dot_general: Any = None,
) -> Array:
    """Sum products of the operands over the subscripts that the result lacks.

    `subscripts` gives each axis a letter, with commas between operands and the result after "->".
    Axes with the same letter are matched up, and a letter repeated within an operand takes its
    diagonal. "..." stands for the remaining axes, which broadcast. Without "->", the result has
    those axes and then the letters that occur once, in alphabetical order. Operands may instead
    alternate with lists of integer labels: `einsum(a, [0, 1], b, [1], [0])`.

    Operands are multiplied two at a time. `optimize` names one of opt_einsum's searches for the
    cheapest order, or is a path from `einsum_path`; unlike NumPy, the default searches. `precision`
    and `preferred_element_type` are as in `matmul`. `_dot_general` is a replacement for
    `lax.dot_general`, which then multiplies each pair.

    >>> a = jnp.array([[1, 2], [3, 4]])
    >>> jnp.einsum("ij,jk->ik", a, a).tolist()
    [[7, 10], [15, 22]]
    >>> jnp.einsum("ii->i", a)
    Array([1, 4], dtype=int32)
    >>> jnp.einsum("...j,...j->...", a, a)
    Array([ 5, 25], dtype=int32)
    """
    refuse_out(out, "einsum")
    subscripts, operands_given = _subscripts_and_operands(subscripts, operands)
    arrays = promote(*operands_given)
    dtype = None if preferred_element_type is None else dtypes.resolve(preferred_element_type)
    kind = arrays[0].dtype if dtype is None else dtype
    custom = _dot_general and functools.partial(_dot_general, preferred_element_type=kind)
    if dtype is not None and not custom:  # every step accumulates in a type at least as wide
        arrays = promote(*arrays, to=lambda own: dtypes.promote((own, False), (dtype, False))[0])
    plan = _plan(subscripts, tuple(x.shape for x in arrays), _strategy(optimize))
    terms = [_with_distinct_labels(_Term(*pair), plan.lengths) for pair in zip(arrays, plan.inputs)]
    for step in plan.path:
        product, *factors = [terms.pop(i) for i in sorted(step, reverse=True)][::-1]
        while factors:
            factor = factors.pop(0)
            needed = "".join(term.labels for term in (*factors, *terms)) + plan.output
            product = _product(product, factor, needed, precision, custom)
        terms.append(product)
    if len(terms) != 1:
        raise ValueError(located(f"The einsum path {optimize} leaves {len(terms)} operands."))
    result = _aligned(_summed_down_to(terms[0], plan.output), plan.output)
    return result if dtype is None else converted(result, dtype)


def einsum_path(
    subscripts: Any, /, *operands: Any, optimize: Any = "auto"
) -> tuple[list[tuple[int, ...]], Any]:
    """The order in which `einsum` would multiply the operands, and a printable report of it.

    The arguments are those of `einsum`, but only the operands' shapes are read. `optimize` names a
    strategy of opt_einsum. The order is a list of tuples of operands' positions.
    """
    subscripts, operands_given = _subscripts_and_operands(subscripts, operands)
    shapes = [getattr(x, "shape", ()) for x in operands_given]
    path, report = opt_einsum.contract_path(
        subscripts, *shapes, shapes=True, optimize=_strategy(optimize)
    )
    return list(path), report

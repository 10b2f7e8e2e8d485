"""Padding matmuls, so that each row of their matrices starts on a vector boundary.

Tensor cores are several times as slow on other rows. Padding each operand and slicing each result
would cost a copy apiece, and leave the kernels between two matmuls unvectorized. So a padded result
stays padded through the pointwise work, reductions and views that lead to the next matmul. The
padding may hold anything there: it is masked where it would be summed.
"""

import functools
import math
from collections.abc import Mapping, Sequence, Set

from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.rewriting import Rewriter, RuleSet, produced_by
from functrace.core.tracing import interpret
from functrace.core.types import Shape
from functrace.kernels.backend import Product, Target
from functrace.kernels.ir.index_maps import strided_source
from functrace.kernels.ir.plan import Layout
from functrace.kernels.lowering.expressions import can_inline
from functrace.kernels.passes.matmul import is_matmul_step
from functrace.primitives import movement
from functrace.primitives.barrier import barrier
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    broadcast_to,
    inverse_permutation,
    padded,
    permuted,
    positions,
    reshape,
    reshaped,
    swap_last,
    transpose,
)
from functrace.primitives.pointwise import like, select
from functrace.primitives.reductions import identity, reduce

_VECTOR_BYTES = 16
_LAUNCH_BYTES = 4 << 20  # the traffic that takes as long as one more launch
_AXES = ("m", "k"), ("k", "n")  # of each operand


def _corner(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    return movement.slice_(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def _masked(x: Array, shape: Shape, value: object, axes: Sequence[int]) -> Array:
    """`x`, with `value` wherever it lies beyond `shape` along one of these axes."""
    for axis in axes:
        if x.shape[axis] > shape[axis]:
            place = positions((x.shape[axis], *[1] * (x.ndim - axis - 1)), 0)
            x = select(place < shape[axis], x, like(x, value))
    return x


def _padded_reshape(old: Shape, wide: Shape, new: Shape) -> Shape | None:
    """The shape `new` with the padding of `old`, if every padded axis is an axis of both."""
    spans = {(math.prod(new[:axis]), length): axis for axis, length in enumerate(new)}
    lengths = list(new)
    for axis, (length, longer) in enumerate(zip(old, wide)):
        if longer > length:
            if (span := (math.prod(old[:axis]), length)) not in spans:
                return None
            lengths[spans[span]] = longer
    return tuple(lengths)


def _product(equation: Equation) -> Product:
    a, b = equation.operands
    return Product.of(a.type, b.type, equation.params["precision"])


class _Choice:
    """Which axes of which matmuls to pad. Costs are in bytes of memory traffic."""

    def __init__(self, target: Target, program: Program, fixed: int) -> None:
        self.target, self.program, self.fixed = target, program, fixed

    @functools.cached_property
    def producers(self) -> dict[Var, Equation]:
        return self.program.producers()

    @functools.cached_property
    def invariant(self) -> set[Atom]:
        found: set[Atom] = set(self.program.inputs[: self.fixed])
        for equation in self.program.equations if self.fixed else ():
            if all(x in found or not isinstance(x, Var) for x in equation.operands):
                found.update(equation.results)
        return found

    def _layout(self, x: Atom) -> Layout | None:
        """That in which a matmul would read its operand in place; None if it would get a copy."""
        assert isinstance(x, Var)
        layout, (*batch, rows, columns) = strided_source(self.producers, x)[1], x.type.shape
        return layout if self.target.reads_layout(tuple(batch), rows, columns, layout) else None

    def is_turned(self, equation: Equation) -> bool:
        """Whether the left operand needs a copy anyway, which is aligned if it goes by columns."""
        a = equation.operands[0]
        m, k = (length * a.type.dtype.itemsize % _VECTOR_BYTES for length in a.type.shape[-2:])
        return bool(k) and not m and not self._layout(a)

    def _unaligned(self, equation: Equation) -> dict[str, int]:
        """The lengths of those of m, n and k that are contiguous and unaligned."""
        is_fixed = all(type(length) is int for x in equation.operands for length in x.type.shape)
        if not is_fixed or not equation.results[0].type.size:
            return {}
        product = _product(equation)
        lengths = {name: getattr(product, name) for name in "mnk"}
        odd = {name for name, n in lengths.items() if n * product.dtype.itemsize % _VECTOR_BYTES}
        if not odd or not is_matmul_step(self.target, product):
            return {}
        a, b = map(self._layout, equation.operands)
        left = "m" if self.is_turned(equation) or a and a.column_stride != 1 else "k"
        contiguous = {"n", left, "k" if b and b.column_stride != 1 else "n"}
        return {name: lengths[name] for name in odd & contiguous}

    def _copy_cost(self, operand: Atom) -> int:
        """Padding is free if a kernel makes the operand anyway, or if it is hoisted."""
        x = operand
        while (made := self.producers.get(x)) and made.primitive.is_view:  # type: ignore[arg-type]
            x = made.operands[0]
        is_free = x in self.invariant or made and can_inline(made) or not self._layout(operand)
        return 0 if is_free else 2 * min(x.type.nbytes, operand.type.nbytes) + _LAUNCH_BYTES

    def _gain(self, equation: Equation, axes: Set[str]) -> int:
        padded = (x for x, own in zip(equation.operands, _AXES) if not axes.isdisjoint(own))
        cost, (result,) = sum(map(self._copy_cost, padded)), equation.results
        if axes != {"k"} and result in self.program.outputs:
            cost += 2 * result.type.nbytes + _LAUNCH_BYTES
        return self.target.misalignment_cost(_product(equation)) - cost

    def axes(self) -> dict[Var, Set[str]]:
        """Matmuls with the same odd lengths pass arrays to each other, so are decided together."""
        groups: dict[frozenset[int], list[tuple[Equation, Set[str]]]] = {}
        for equation in self.program.equations:
            if equation.primitive is matmul and (lengths := self._unaligned(equation)):
                groups.setdefault(frozenset(lengths.values()), []).append((equation, set(lengths)))
        chosen = {}
        for group in groups.values():
            if any(self.target.misalignment_cost(_product(equation)) for equation, _ in group):
                gains = [self._gain(*member) for member in group]
                for (equation, axes), gain in zip(group, gains):
                    traffic = sum(x.type.nbytes for x in (*equation.operands, *equation.results))
                    if gain > 0 or sum(gains) > 0 and gain > -traffic:
                        chosen[equation.results[0]] = axes
        return chosen


class _Padding(Rewriter):
    def __init__(self, choice: _Choice, axes: Mapping[Var, Set[str]]) -> None:
        super().__init__(RuleSet())
        self.axes, self.is_turned, program = axes, choice.is_turned, choice.program
        self.wide: dict[Atom, Array] = {}  # the padded array whose corner each value is
        self.multiplied: set[Atom] = set()  # operands of matmuls, whose padding must be zeros
        self.wanted: set[Atom] = set()  # the values that lead to a matmul or a reduction
        for equation in reversed(program.equations):
            primitive, results = equation.primitive, equation.results
            is_view = primitive in (reshape, transpose)
            if primitive is matmul or is_view and results[0] in self.multiplied:
                self.multiplied.update(equation.operands)
            passes_on = (is_view or primitive.pointwise) and results[0] in self.wanted
            if passes_on or primitive in (matmul, reduce):
                self.wanted.update(equation.operands)

    def inline(self, program: Program, arguments: Sequence[Array]) -> list[Array]:
        return interpret(program, arguments, self._step)

    def _step(self, equation: Equation, operands: list[Array]) -> list[Array]:
        primitive, wide = equation.primitive, None
        if primitive is matmul:
            wide = self._matmul(equation, operands)
        elif any(x in self.wide for x in equation.operands):
            wide = self._on_padded(equation, operands)
        if wide is None:
            return primitive.apply(operands, equation.params)
        (var,) = equation.results
        if wide.shape != var.type.shape:
            if var in self.multiplied and primitive not in (reshape, transpose):
                wide = _masked(wide, var.type.shape, 0, range(wide.ndim))
            self.wide[var] = wide
        return [_corner(wide, var.type.shape)]

    def _matmul(self, equation: Equation, operands: list[Array]) -> Array | None:
        (result,), product = equation.results, _product(equation)
        if not (axes := self.axes.get(result)):
            return None
        lengths, multiple = product._asdict(), _VECTOR_BYTES // product.dtype.itemsize
        lengths |= {name: lengths[name] + -lengths[name] % multiple for name in axes}

        def operand(atom: Atom, x: Array, own: Sequence[str]) -> Array:
            shape, wide = (*x.shape[:-2], *(lengths[name] for name in own)), self.wide.get(atom)
            if wide is not None and all(a >= b for a, b in zip(wide.shape, shape)):
                return _corner(wide, shape)
            return self._with_zeros(x, shape)

        a, b = map(operand, equation.operands, operands, _AXES)
        if "k" not in axes and self.is_turned(equation):
            a = swap_last(barrier(swap_last(a))[0])
        return matmul(a, b, **equation.params)

    def _with_zeros(self, x: Array, shape: Shape) -> Array:
        """Padded before any view, so that matmuls of `x` and of its transpose share one copy."""
        if x.shape == shape:
            return x
        if made := produced_by(x, transpose):
            axes = made.params["axes"]
            before = tuple(shape[axis] for axis in inverse_permutation(axes))
            return permuted(self._with_zeros(made.operands[0], before), axes)
        made = produced_by(x, movement.broadcast)
        if made and made.operands[0].shape[-2:] == x.shape[-2:] and x.shape[:-2] == shape[:-2]:
            source = made.operands[0]
            return broadcast_to(self._with_zeros(source, source.shape[:-2] + shape[-2:]), shape)
        return padded(x, [(0, new - old, 0) for old, new in zip(x.shape, shape)])

    def _on_padded(self, equation: Equation, operands: list[Array]) -> Array | None:
        """The equation's result from padded operands, or None to compute it from their corners."""
        primitive, params, wide = (
            equation.primitive,
            equation.params,
            self.wide.get(equation.operands[0]),
        )
        if primitive is reduce and wide is not None:
            neutral = identity(params["op"], wide.dtype)
            total = reduce(_masked(wide, operands[0].shape, neutral, params["axes"]), **params)
            # Fused with the slice that follows, it would run over the odd length.
            return total if total.shape == equation.results[0].type.shape else barrier(total)[0]
        if len(equation.results) != 1 or equation.results[0] not in self.wanted:
            return None
        shape = equation.results[0].type.shape
        if primitive is transpose and wide is not None:
            return transpose(wide, **params)
        if primitive is reshape and wide is not None:
            longer = _padded_reshape(operands[0].shape, wide.shape, shape)
            return None if longer is None else reshaped(wide, longer)
        shapes = {
            self.wide[x].shape
            for x in equation.operands
            if x in self.wide and x.type.shape == shape
        }
        if not primitive.pointwise or equation.has_effects or len(shapes) != 1:
            return None
        (longer,) = shapes

        def operand(atom: Atom, x: Array) -> Array:
            own = _stretched_shape(x.shape, shape, longer)
            if atom in self.wide and self.wide[atom].shape == own:
                return self.wide[atom]
            return self._stretched(x, own)

        return primitive(*map(operand, equation.operands, operands), **params)

    def _stretched(self, x: Array, shape: Shape) -> Array:
        """`x` with any padding. What is made from indices alone just carries on, with no test."""
        found = self._generated(x, shape, depth=8)
        return self._with_zeros(x, shape) if found is None else found

    def _generated(self, x: Array, shape: Shape, depth: int) -> Array | None:
        if x.shape == shape:
            return x
        equation = self.producers.get(self.atom(x))
        made = equation and depth and produced_by(x, equation.primitive)
        if not made or not equation:
            return None
        primitive = equation.primitive
        if primitive is movement.iota:
            return primitive(**{**made.params, "size": shape[0]})
        if primitive is reshape:
            before = _padded_reshape(x.shape, shape, made.operands[0].shape)
            source = (
                None if before is None else self._generated(made.operands[0], before, depth - 1)
            )
            return None if source is None else reshaped(source, shape)
        if primitive is not movement.broadcast and not primitive.pointwise:
            return None
        operands = [
            self._generated(y, _stretched_shape(y.shape, x.shape, shape), depth - 1)
            for y in made.operands
        ]
        if any(y is None for y in operands):
            return None
        params = made.params if primitive.pointwise else {"shape": shape}
        return primitive(*operands, **params)  # type: ignore[arg-type]


def _stretched_shape(own: Shape, old: Shape, new: Shape) -> Shape:
    """The shape that broadcasts to `new` as `own` does to `old`."""
    skipped = len(old) - len(own)
    return tuple(b if n == a else n for n, a, b in zip(own, old[skipped:], new[skipped:]))


def with_aligned_matmuls(program: Program, target: Target, fixed: int) -> Program:
    """The first `fixed` inputs are loop-invariant, so their padding will be hoisted."""
    axes = (choice := _Choice(target, program, fixed)).axes()
    return _Padding(choice, axes).apply(program) if axes else program

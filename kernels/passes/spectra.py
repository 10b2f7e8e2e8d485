"""FFT pruning: real transforms of which only a few low frequencies matter.

Spectral layers and filters read a corner of `rfft`'s result, or give `irfft` zeros beyond one.
Along the halved axis, that corner is a matmul with a few rows of the DFT matrix. The other axes
are then transformed, and all the work in between is done, at the corner's size.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core.array import Array, Constant
from functrace.core.dtypes import DType
from functrace.core.program import Atom, Equation, Literal, Program, Var, map_bodies
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.primitives import movement
from functrace.primitives import pointwise as ops
from functrace.primitives.fft import fft, normalized
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    Axes,
    broadcast_to,
    concatenated,
    pad_axis,
    replaced,
    reshaped,
    slice_axis,
)
from functrace.primitives.reductions import reduced

_MAX_FREQUENCIES = 32  # each costs two multiplications for every element
_MAX_LENGTH = 8192
_MAX_TERMS = 64  # of a sum that rounds little more than an FFT
_MAX_SHORT = 160
_MAX_DEPTH = 24  # of the equations that are followed back from a value
_KEEPING_ZEROS = ops.add, ops.accumulate, ops.sub, ops.neg, ops.real, ops.imag, ops.complex_


def _waves(count: int, length: int, places: np.ndarray) -> np.ndarray:
    """[real or imaginary, frequency, place]"""
    angles = 2 * np.pi / length * (np.outer(np.arange(count), places) % length)
    return np.stack([np.cos(angles), -np.sin(angles)])


def _constant(values: np.ndarray, dtype: DType) -> Array:
    return Constant(np.ascontiguousarray(values, dtype), ArrayType(values.shape, dtype))


def _applied(matrix: np.ndarray, x: Array, axis: int) -> Array:
    """`matrix` times each line of `x` along one axis."""
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    w = _constant(matrix if after > 1 else matrix.T, x.dtype)
    if after > 1:
        operands = broadcast_to(w, (before, *w.shape)), reshaped(x, (before, x.shape[axis], after))
    else:
        operands = reshaped(x, (before, x.shape[axis])), w
    return reshaped(matmul(*operands, precision="float32"), replaced(x.shape, axis, len(matrix)))


def _along_others(x: Array, kind: str, axes: Axes, norm: str) -> Array:
    return fft(x, kind=kind, axes=axes, length=x.shape[axes[-1]], norm=norm) if axes else x


def _spectrum(real: Array, imag: Array, axis: int) -> Array:
    """The constant term is real, though zero times an infinity is not zero."""
    return ops.complex_(real, pad_axis(slice_axis(imag, axis, 1, imag.shape[axis]), axis, 1, 0))


def _projected(waves: np.ndarray, x: Array, axis: int) -> Array:
    count = waves.shape[1]
    both = _applied(waves.reshape(2 * count, -1), x, axis)
    real, imag = (slice_axis(both, axis, start, start + count) for start in (0, count))
    return _spectrum(real, imag, axis)


def _decimated(x: Array, count: int, axis: int, scale: float) -> Array:
    """One step of Cooley and Tukey: transform each phase `x[p::phases]`, then turn and add them.

    A phase spans whole periods of every low frequency. So a strong tone cancels within a short sum,
    where in consecutive samples it would build up, and its rounding with it.
    """
    length = x.shape[axis]
    terms = min(
        range(_MAX_TERMS // 2, _MAX_TERMS + 1), key=lambda n: (length % n != 0, abs(n - 4 * count))
    )
    phases = -(-length // terms)
    x = pad_axis(x, axis, 0, terms * phases - length)
    x = reshaped(x, (*x.shape[:axis], terms, phases, *x.shape[axis + 1 :]))
    each = _projected(scale * _waves(count, length, phases * np.arange(terms)), x, axis)
    real, imag = _waves(count, length, np.arange(phases))
    turns = (real + 1j * imag).reshape(count, phases, *[1] * (x.ndim - axis - 2))
    total = reduced(
        each * broadcast_to(_constant(turns, each.dtype), each.shape), "add", [axis + 1]
    )
    return _spectrum(ops.real(total), ops.imag(total), axis)


def _low_rfft(x: Array, count: int, *, kind: str, axes: Axes, length: int, norm: str) -> Array:
    scale = float(normalized(np.ones(()), kind, length, norm))
    axis, is_short = axes[-1], length <= _MAX_SHORT
    # With a prime factor above 7, an FFT is slower and rounds more.
    is_rough = pow(2 * 3 * 5 * 7, length, length) != 0
    if length <= _MAX_TERMS or is_short and is_rough:
        spectrum = _projected(scale * _waves(count, length, np.arange(length)), x, axis)
    elif is_short or is_rough:
        spectrum = _decimated(x, count, axis, scale)
    else:  # as quick as a matmul, so only the work after it is saved
        whole = fft(x, kind=kind, axes=(axis,), length=length, norm=norm)
        spectrum = slice_axis(whole, axis, 0, count)
    return _along_others(spectrum, "fft", axes[:-1], norm)


def _low_irfft(x: Array, *, kind: str, axes: Axes, length: int, norm: str) -> Array:
    x, axis = _along_others(x, "ifft", axes[:-1], norm), axes[-1]
    waves = normalized(_waves(x.shape[axis], length, np.arange(length)), kind, length, norm)
    waves[:, 1:] *= 2  # for their mirror images
    # The constant term has no imaginary part, whatever the operand says.
    both = concatenated([ops.real(x), slice_axis(ops.imag(x), axis, 1, x.shape[axis])], axis)
    matrix = np.concatenate([waves[0], np.roll(waves[1], -1, 0)]).T  # an even depth, for vectors
    return _applied(matrix, pad_axis(both, axis, 0, 1), axis)


def _literal(x: Atom) -> Any:
    return x.value if isinstance(x, Literal) else None


class _Bounds:
    """Along one axis, which counts from the last: where each value's nonzero elements end, and
    where those that are read do."""

    def __init__(self, program: Program, axis: int) -> None:
        self.axis, self.producers = axis, program.producers()
        self.nonzero: dict[Atom, float] = {}
        for equation in program.equations:
            self.nonzero.update(dict.fromkeys(equation.results, self._nonzero_end(equation)))
        self.read: dict[Atom, float] = dict.fromkeys(program.outputs, math.inf)
        for equation in reversed(program.equations):
            for number, x in enumerate(equation.operands):
                self.read[x] = max(self.read.get(x, 0), self._read_end(equation, number))

    def is_long(self, x: Atom) -> bool:
        """Whether it has the axis, and is not broadcast along it."""
        length = x.type.shape[self.axis] if x.type.ndim >= -self.axis else None
        return type(length) is int and length > 1

    def _index_end(self, index: Atom) -> float:
        made = self.producers.get(index)  # type: ignore[arg-type]
        if made and made.primitive is movement.iota and type(made.params["size"]) is int:
            return made.params["size"]
        if made and made.primitive in (movement.reshape, movement.broadcast):
            return self._index_end(made.operands[0])
        if made and made.primitive is ops.add and (start := _literal(made.operands[1])) is not None:
            return self._index_end(made.operands[0]) + int(start) if start >= 0 else math.inf
        return math.inf

    def _addressed_end(self, x: Atom, indices: Sequence[Atom]) -> float:
        place = x.type.ndim + self.axis
        return self._index_end(indices[place]) if 0 <= place < len(indices) else math.inf

    def _nonzero_end(self, equation: Equation) -> float:
        primitive, operands = equation.primitive, equation.operands
        ends = [0 if _literal(x) == 0 else self.nonzero.get(x, math.inf) for x in operands]
        if primitive is movement.broadcast or primitive in _KEEPING_ZEROS:
            return max(ends)
        if primitive is ops.select:
            return max(ends[1:])
        if primitive is ops.mul:
            pairs = zip(map(_literal, operands), ends[::-1])
            return min(
                (end for c, end in pairs if c is not None and np.isfinite(c)), default=math.inf
            )
        if primitive is movement.pad and self.is_long(result := equation.results[0]):
            return result.type.shape[self.axis] - equation.params["padding"][self.axis][1]
        if primitive is scatter and self.is_long(operands[0]):
            return max(ends[0], self._addressed_end(operands[0], operands[2:]))
        return math.inf

    def _read_end(self, equation: Equation, number: int) -> float:
        primitive, params, x = equation.primitive, equation.params, equation.operands[number]
        if not self.is_long(x):
            return math.inf
        if primitive.pointwise or primitive is scatter and number == 0:
            return self.read.get(equation.results[0], 0)
        if primitive is gather and number == 0:
            return self._addressed_end(x, equation.operands[1:])
        if primitive is movement.slice_:
            start, step, count = (params[name][self.axis] for name in ("starts", "steps", "shape"))
            return end if type(end := start + (count - 1) * step + 1) is int else math.inf
        return math.inf


def _frequencies(program: Program) -> dict[Var, tuple[_Bounds, int]]:
    """The transforms to prune, by their results, with how many frequencies they keep."""
    bounds, found = functools.cache(functools.partial(_Bounds, program)), {}
    for e in program.equations:
        if e.primitive is fft and e.params["kind"] in ("rfft", "irfft"):
            (x,), (result,), length = e.operands, e.results, e.params["length"]
            if (
                all(type(n) is int and n > 0 for n in (*x.type.shape, length))
                and length <= _MAX_LENGTH
            ):
                own = bounds(e.params["axes"][-1] - x.type.ndim)
                count = own.read.get(result) if e.params["kind"] == "rfft" else own.nonzero.get(x)
                if count and count <= min(_MAX_FREQUENCIES, length // 4):
                    found[result] = own, int(count)
    return found


class _Pruning(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(RuleSet())
        self.pruned, self.originals = _frequencies(program), program.producers()
        self.values: dict[Atom, Array] = {}
        self.corner = functools.cache(self._corner)
        self.spectra: dict[Atom, _Bounds] = {}  # the values of which only a corner is right

    def inline(self, program: Program, arguments: Sequence[Array]) -> list[Array]:
        return interpret(program, arguments, self._step)

    def _step(self, equation: Equation, operands: list[Array]) -> list[Array]:
        primitive, params = equation.primitive, map_bodies(with_pruned_transforms, equation.params)
        self.values.update(zip(equation.operands, operands))
        if primitive is fft and (result := equation.results[0]) in self.pruned:
            bounds, count = self.pruned[result]
            if params["kind"] == "irfft":
                return [_low_irfft(self.corner(equation.operands[0], bounds, count), **params)]
            axis, self.spectra[result] = params["axes"][-1], bounds
            low = _low_rfft(operands[0], count, **params)
            return [pad_axis(low, axis, 0, result.type.shape[axis] - count)]
        if source := next((x for x in equation.operands if x in self.spectra), None):
            bounds = self.spectra[source]
            if primitive in (gather, movement.slice_):
                corner = self.corner(source, bounds, int(bounds.read[source]))
                return [primitive(corner, *operands[1:], **params)]
            self.spectra.update(dict.fromkeys(equation.results, bounds))
        return primitive.apply(operands, params)

    def _corner(self, x: Atom, bounds: _Bounds, count: int, depth: int = _MAX_DEPTH) -> Array:
        """The first `count` along the axis, computed at that size from as far back as can be."""
        if not bounds.is_long(x):
            return self.values[x]
        made, place = self.originals.get(x) if depth else None, x.type.ndim + bounds.axis  # type: ignore[arg-type]
        of = lambda y: self.corner(y, bounds, count, depth - 1)
        if made and made.primitive is movement.broadcast:
            return broadcast_to(of(made.operands[0]), replaced(x.type.shape, place, count))
        if made and made.primitive.pointwise:
            return made.primitive(*map(of, made.operands), **made.params)
        if made and made.primitive is scatter and place < len(made.operands) - 2:
            base, *others = made.operands  # what would be written beyond the corner is dropped
            return scatter(of(base), *(self.values[y] for y in others), **made.params)
        return slice_axis(self.values[x], place, 0, count)


def _can_prune(program: Program) -> bool:
    bodies = (body for equation in program.equations for body in equation.bodies())
    return program.uses(fft) and (bool(_frequencies(program)) or any(map(_can_prune, bodies)))


def with_pruned_transforms(program: Program) -> Program:
    return _Pruning(program).apply(program) if _can_prune(program) else program

"""Factorizations and solves by LAPACK, which give what the eager ones in `primitives.lapack` do.

Each recipe writes the code for one matrix. It is given the operands, then the results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.kernels.backends.cpu.library import factorizations, lapack_calls
from functrace.kernels.backends.cpu.library.batches import Batch
from functrace.kernels.backends.cpu.library.lapack_calls import Frame, Matrix
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.threads.pool import BRIEF_WORK, TaskFunction, task_function
from functrace.kernels.ir.plan import Layout
from functrace.primitives import lapack, linalg, spectral
from functrace.primitives.matrices import identity
from functrace.primitives.movement import broadcast_to, iota, zeros

_BLOCK = 64  # columns of working memory, which is no less than LAPACK's blocks take
_MAX_TASKS = 32  # OpenBLAS has buffers for only so many callers at once
_MAX_SHARED = 1 << 16  # elements of a matrix; larger ones go in turn, on LAPACK's own threads


def _cholesky(frame: Frame, a: Matrix, factor: Matrix) -> None:
    f, size = frame.f, a.shape[0]
    frame.copy(a, factor)
    # To LAPACK, a row-major matrix is its transpose.
    definite = frame.call("potrf", "U", size, factor, size)
    nan, zero = (frame.number(x, a.dtype) for x in (math.nan, 0))

    def finish(i: Value) -> None:
        after = f.binary("add", i, 1)
        with f.when(f.binary("icmp slt", after, size)):
            f.loop(after, size, 1, lambda j: frame.store(factor, i, j, zero))
        with f.when(f.binary("icmp eq", definite, 0)):
            f.loop(0, after, 1, lambda j: frame.store(factor, i, j, nan))

    f.loop(0, size, 1, finish)


def _triangular_solve(
    frame: Frame,
    a: Matrix,
    b: Matrix,
    x: Matrix,
    *,
    lower: bool,
    transposed: bool,
    unit_diagonal: bool,
) -> None:
    (size, columns), part, diagonal = b.shape, "LU"[lower], "NU"[unit_diagonal]
    frame.copy(b, x)
    if columns == 1:
        frame.call("trsv", part, "TN"[transposed], diagonal, size, a, size, x, 1, library="blas")
        return
    frame.store(one := frame.array(1), 0, 0, frame.number(1, a.dtype))
    form = "R", part, "NT"[transposed], diagonal
    frame.call("trsm", *form, columns, size, one, a, size, x, columns, library="blas")


def _lu(frame: Frame, a: Matrix, factors: Matrix, pivots: Matrix, order: Matrix) -> None:
    f, own = frame.f, frame.array(*a.shape)
    frame.copy(a, own)
    frame.call("getrf", *a.shape, own, a.shape[0], pivots)
    frame.copy(own, factors)
    frame.fill(order, lambda _, j: f.cast("trunc", j, "i32"))

    def swap(_: Value, j: Value) -> Value:
        pivot = f.binary("sub", frame.load(pivots, 0, j), 1)
        # NaN has made some libraries choose a row that does not exist.
        places = j, f.intrinsic("umin", f.cast("zext", pivot, "i64"), constant(a.shape[0] - 1))
        for place, row in zip(places, [frame.load(order, 0, place) for place in places[::-1]]):
            frame.store(order, 0, place, row)
        return f.cast("trunc", places[1], "i32")

    frame.fill(pivots, swap)


def _qr(frame: Frame, a: Matrix, q: Matrix, r: Matrix, *, full: bool) -> None:
    f, (height, width), inner = frame.f, a.shape, q.shape[1]
    own, taus = frame.array(height, max(width, inner)), frame.array(min(a.shape))
    work, zero = frame.work(_BLOCK * own.shape[1]), frame.number(0, a.dtype)
    frame.copy(a, own)
    frame.call("geqrf", height, width, own, height, taus, *work)
    frame.fill(r, lambda i, j: f.select(f.binary("icmp sle", i, j), frame.load(own, i, j), zero))
    frame.call(
        "ungqr" if frame.is_complex else "orgqr", *q.shape, min(a.shape), own, height, taus, *work
    )
    frame.copy(own._replace(shape=q.shape), q)


def _column_pivots(frame: Frame, a: Matrix, order: Matrix) -> None:
    own, (height, width) = frame.array(*a.shape), a.shape
    frame.copy(a, own)
    frame.fill(order, lambda *_: constant(0, "i32"))
    work = *frame.work(3 * (width + 1)), *_real_work(frame, 2 * width)
    frame.call("geqp3", height, width, own, height, order, frame.array(min(a.shape)), *work)
    frame.fill(order, lambda i, j: frame.f.binary("sub", frame.load(order, i, j), 1))


def _real_work(frame: Frame, length: int) -> list[Any]:
    """The further array that a complex routine takes."""
    return [frame.array(length, dtype=dtypes.to_real(frame.dtype))] if frame.is_complex else []


def _iterative(
    frame: Frame,
    finite: Value,
    run: Callable[[], Value],
    results: Sequence[tuple[Matrix, Matrix | Callable[[Value, Value], Value]]],
) -> None:
    """Such a routine may spin on a matrix that is not finite, so it never sees one. That, or its
    failure, makes every result NaN. Each is a copy of an array, or a function of two indices."""
    f = frame.f
    (valid,) = f.changed_if(finite, [finite], lambda: [run()])
    for target, source in results:
        element = functools.partial(frame.load, source) if isinstance(source, Matrix) else source
        nan = frame.number(math.nan, source.dtype if isinstance(source, Matrix) else target.dtype)
        frame.fill(target, lambda i, j: f.select(valid, element(i, j), nan))  # noqa: B023


def _eigh(frame: Frame, a: Matrix, *results: Matrix, vectors: bool) -> None:
    size, real = a.shape[0], dtypes.to_real(frame.dtype)
    own, values = frame.array(size, size), frame.array(size, dtype=real)
    squares = vectors * size * size
    work: Sequence[Any]
    if frame.is_complex:
        work = *frame.work(_BLOCK * size + squares), *frame.work(1 + 5 * size + 2 * squares, real)
    else:
        work = frame.work(1 + 6 * size + 2 * squares if vectors else _BLOCK * size)
    arguments = "NV"[vectors], "L", size, own, size, values, *work
    name, integers = (
        "heevd" if frame.is_complex else "syevd",
        frame.work(3 + 5 * size, dtypes.int32),
    )
    run = lambda: frame.call(name, *arguments, *integers)
    finite = frame.copy_if_finite(a, own, lower=True)
    _iterative(frame, finite, run, list(zip(results, (values, own))))


def _svd(frame: Frame, a: Matrix, *results: Matrix, vectors: bool, full: bool) -> None:
    own, least, most = frame.array(*a.shape), min(a.shape), max(a.shape)
    values = frame.array(least, dtype=dtypes.to_real(frame.dtype))
    u, vh = (frame.array(*results[k].shape) if vectors else frame.array(1) for k in (1, 2))
    reals = least * max(5 * least + 7, 2 * most + 2 * least + 1) if vectors else 7 * least
    length = lapack.svd_work(frame.dtype, a.shape, vectors=vectors, full=full)
    work = (
        *frame.work(length),
        *_real_work(frame, reals),
        frame.array(8 * least, dtype=dtypes.int32),
    )
    matrices = own, a.shape[0], values, u, u.shape[0], vh, vh.shape[0]
    run = lambda: frame.call("gesdd", "SA"[full] if vectors else "N", *a.shape, *matrices, *work)
    _iterative(frame, frame.copy_if_finite(a, own), run, list(zip(results, (values, u, vh))))


def _eig(frame: Frame, a: Matrix, *results: Matrix, left: bool, right: bool) -> None:
    f, size = frame.f, a.shape[0]
    own, values = frame.array(size, size), [frame.array(size) for _ in range(2 - frame.is_complex)]
    u, v = (frame.array(size, size) if wanted else frame.array(1) for wanted in (left, right))
    work = (
        *frame.work(lapack.eig_work(frame.dtype, size, left, right)),
        *_real_work(frame, 2 * size),
    )
    matrices = own, size, *values, u, u.shape[0], v, v.shape[0]
    run = lambda: frame.call("geev", "NV"[left], "NV"[right], size, *matrices, *work)
    pair = lambda re, im: f.shuffle(f.splat(re, 1), [0, 1], f.splat(im, 1))

    def vector(basis: Matrix, i: Value, j: Value) -> Value:
        """Two real columns hold a conjugate pair, of which the one above the real axis is first."""
        height = frame.load(values[1], 0, j)
        above, below = (f.binary(test, height, 0) for test in ("fcmp ogt", "fcmp olt"))
        first = f.intrinsic("smax", f.binary("add", j, f.cast("sext", below, "i64")), constant(0))
        im = frame.load(basis, i, f.least(f.binary("add", first, 1), size - 1))
        im = f.select(
            below, f.emit(f"fneg {im}", im.element), f.select(above, im, constant(0, im.element))
        )
        return pair(frame.load(basis, i, first), im)

    sources: list[Any] = [values[0], *[u] * left, *[v] * right]
    if not frame.is_complex:
        value = lambda i, j: pair(*(frame.load(part, i, j) for part in values))
        sources = [value, *(functools.partial(vector, basis) for basis in sources[1:])]
    _iterative(frame, frame.copy_if_finite(a, own), run, list(zip(results, sources)))


def _schur(frame: Frame, a: Matrix, *results: Matrix) -> None:
    size, unused = a.shape[0], frame.array(1, dtype=dtypes.int32)  # as it is not to sort
    own, basis = frame.array(size, size), frame.array(size, size)
    values = [frame.array(size) for _ in range(2 - frame.is_complex)]
    work = *frame.work(lapack.eig_work(frame.dtype, size, False, True)), *_real_work(frame, size)
    matrices = own, size, unused, *values, basis, size
    run = lambda: frame.call("gees", "V", "N", unused, size, *matrices, *work, unused)
    _iterative(frame, frame.copy_if_finite(a, own), run, list(zip(results, (own, basis))))


_RECIPES: dict[Primitive, Callable[..., None]] = {
    linalg.cholesky: _cholesky,
    linalg.triangular_solve: _triangular_solve,
    linalg.lu: _lu,
    linalg.qr: _qr,
    linalg.column_pivots: _column_pivots,
    spectral.eigh: _eigh,
    spectral.svd: _svd,
    spectral.eig: _eig,
    spectral.schur: _schur,
}


@dataclass(frozen=True)
class Lapack:
    """A primitive's recipe, computing in `dtype`. `types` are the operands', then the results'."""

    summary: str  # the primitive's name
    params: tuple[tuple[str, bool], ...]
    dtype: DType
    types: tuple[ArrayType, ...]
    batch: Batch

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    def write(self, f: Function, number: Value, memory: Value) -> int:
        """The code for one item. Gives how many bytes of the memory it uses."""
        matrices, frame = [], Frame(f, self.dtype, memory)
        for position, type in enumerate(self.types, 1):
            height, width = (1, *type.shape[self.types[0].ndim - 2 :])[-2:]
            offset = f.affine((number, height * width * type.dtype.itemsize))
            start = f.at(f.word(f.arguments[0], position), "i8", offset)
            matrices.append(Matrix(start, type.dtype, (height, width), (width, 1)))
        (recipe,) = (x for primitive, x in _RECIPES.items() if primitive.name == self.summary)
        lapack_calls.within_gate(f, lambda: recipe(frame, *matrices, **dict(self.params)))
        return frame.used

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f = task_function(name)
        return self.batch.emit(f, len(self.types), functools.partial(self.write, f))


def _of_empty(a: Array, type: ArrayType) -> Array:
    """The factors of an empty matrix are identities, and its rows stay in order."""
    if not type.size:
        return zeros(type)
    if type.ndim == a.ndim:
        return identity(type.shape, type.dtype)
    return broadcast_to(iota(size=type.shape[-1], dtype=type.dtype), type.shape)


def _call(primitive: Primitive, operands: Sequence[Array], params: dict[str, bool]) -> Any:
    a, types = operands[0], primitive.result_types([x.type for x in operands], params)
    if not operands[-1].size:
        return [_of_empty(a, type) for type in types]
    (*stack, height, width), is_iterative = a.shape, primitive.decompose is None
    # The eager form takes such stacks in double precision, which costs little more at their size.
    is_widened = primitive in (spectral.eigh, spectral.svd) and lapack.as_one_stack(a)
    dtype = np.promote_types(a.dtype, np.float64) if is_widened else a.dtype
    count, side = math.prod(stack), min(height, width, operands[-1].shape[-1])
    # Never brief, since the gate needs the interpreter to have been released.
    work = BRIEF_WORK + height * width * (8 + side // 16) * (16 if is_iterative else 1)
    largest = max(type.size for type in (a.type, *types)) // count
    batch = Batch(count, min(count, _MAX_TASKS) if largest <= _MAX_SHARED else 1, 0, work)
    signature = tuple(ArrayType(x.shape, x.dtype) for x in (*(y.type for y in operands), *types))
    settings = tuple((name, bool(value)) for name, value in params.items())
    kernel = Lapack(primitive.name, settings, dtype, signature, batch)
    draft = task_function("draft")
    batch = batch._replace(memory=kernel.write(draft, *draft.arguments[2:]))
    if max(batch.memory // dtype.itemsize, largest) >= 2**31 or not lapack_calls.is_available():
        return None
    return batch.call(replace(kernel, batch=batch), operands, types)


def lower(primitive: Primitive, /, *operands: Array, **params: bool) -> Any:
    """Our own code is quicker for matrices small enough that it does not decline them."""
    for rule in factorizations.LOWERINGS.get(primitive), primitive.decompose:
        if rule and (results := rule(*operands, **params)) is not None:
            return results
    results = _call(primitive, operands, params)
    return results if results is None or primitive.multiple_results else results[0]

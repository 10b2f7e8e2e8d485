"""The passes of Stockham's FFT, on as many lines at once as a vector has lanes.

An element is a vector of real parts and then one of imaginary parts, so no pass moves a lane. The
inverse butterfly is the forward one with its results in reverse order, so both share their code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core.dtypes import DType
from functrace.kernels.backends.cpu.library.microkernels import lanes_of
from functrace.kernels.backends.cpu.library.routines import routine
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import element_of, literal

MAX_RADIX = 127  # a pass costs in proportion to it; beyond, Bluestein's convolution is cheaper
_MAX_UNROLLED = 5


class Pair(NamedTuple):
    re: Value
    im: Value


class Vectors:
    """Complex arithmetic on elements, and their loads and stores."""

    def __init__(self, f: Function, dtype: DType) -> None:
        self.f, self.dtype, self.scalar, self.lanes = f, dtype, element_of(dtype), lanes_of(dtype)
        self.vector = f"<{self.lanes} x {self.scalar}>"

    def number(self, value: float) -> Value:
        return literal(float(self.dtype.type(value)), self.dtype, self.lanes)

    def at(self, start: Value, index: Integer) -> Value:
        return self.f.at(start, f"[2 x {self.vector}]", index)

    def load(self, start: Value, index: Integer = 0) -> Pair:
        place = self.at(start, index)
        halves = place, self.f.at(place, self.vector, 1)
        return Pair(*(self.f.load(half, self.scalar, self.lanes) for half in halves))

    def store(self, start: Value, index: Integer, z: Pair) -> None:
        self.f.store(place := self.at(start, index), z.re)
        self.f.store(self.f.at(place, self.vector, 1), z.im)

    def entry(self, table: Value, index: Integer) -> Value:
        """The address of a complex number in a table."""
        return self.f.at(table, f"[2 x {self.scalar}]", index)

    def splat(self, table: Value, index: Integer) -> Pair:
        f, place = self.f, self.entry(table, index)
        halves = place, f.at(place, self.scalar, 1)
        return Pair(*(f.splat(f.load(half, self.scalar), self.lanes) for half in halves))

    def both(self, op: str, z: Pair, w: Pair) -> Pair:
        return Pair(self.f.binary(op, z.re, w.re), self.f.binary(op, z.im, w.im))

    def turned(self, z: Pair, w: Pair) -> tuple[Pair, Pair]:
        """z - i w and z + i w."""
        op = self.f.binary
        less = Pair(op("fadd", z.re, w.im), op("fsub", z.im, w.re))
        return less, Pair(op("fsub", z.re, w.im), op("fadd", z.im, w.re))

    def add_multiple(self, total: Pair, factor: Value, z: Pair) -> Pair:
        return Pair(*(self.f.intrinsic("fma", factor, x, y) for x, y in zip(z, total)))

    def times(self, z: Pair, w: Pair) -> Pair:
        f = self.f
        negated = f.emit(f"fneg {f.binary('fmul', z.im, w.im)}", self.scalar, self.lanes)
        re = f.intrinsic("fma", z.re, w.re, negated)
        return Pair(re, f.intrinsic("fma", z.re, w.im, f.binary("fmul", z.im, w.re)))

    def butterfly(self, x: Sequence[Pair]) -> list[Pair]:
        """The forward transform of up to five elements."""
        size, half = len(x), len(x) // 2
        if size == 1:
            return list(x)
        y = list(x)
        if size % 2 == 0:
            for k, (a, b) in enumerate(zip(self.butterfly(x[::2]), self.butterfly(x[1::2]))):
                if 4 * k == size:
                    y[k], y[k + half] = self.turned(a, b)
                else:
                    y[k], y[k + half] = self.both("fadd", a, b), self.both("fsub", a, b)
            return y
        steps = range(1, half + 1)
        sums, gaps = ([self.both(op, x[j], x[-j]) for j in steps] for op in ("fadd", "fsub"))
        for k in steps:
            y[0] = self.both("fadd", y[0], sums[k - 1])
            even, odd = x[0], Pair(self.number(0), self.number(0))
            for j, total, gap in zip(steps, sums, gaps):
                root = complex(roots(j * k, size, inverse=True))
                even = self.add_multiple(even, self.number(root.real), total)
                odd = self.add_multiple(odd, self.number(root.imag), gap)
            y[k], y[-k] = self.turned(even, odd)
        return y


def roots(powers: Any, order: int, inverse: bool = False) -> np.ndarray:
    """Powers of a root of unity. Quarter turns are taken out exactly, for accuracy."""
    quarters, rest = np.divmod(8 * (np.asarray(powers, np.int64) % order) + order, 2 * order)
    values = np.exp(1j * (np.pi / 4 * ((rest - order) / order)))
    values = values * np.array([1, 1j, -1, -1j, 1])[quarters]
    return values if inverse else values.conj()


def radices(length: int) -> list[int] | None:
    """The factor that each pass takes, or None if the length has a large prime one."""
    found = []
    for radix in (4, 2, *range(3, MAX_RADIX + 1, 2)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


class _Pass:
    """Butterfly (p, q) reads elements q + span * (p + groups * j), and writes elements
    q + span * (radix * p + k), each but the first times a twiddle that depends on p and k."""

    def __init__(self, name: str, dtype: DType, radix: int | None) -> None:
        self.f = f = Function(name, ("ptr",) * 4 + ("i64",) * 4)
        self.source, self.target, self.table, self.spare = f.arguments[:4]
        self.groups, self.span, inverse = f.arguments[4:7]
        self.radix, self.v = constant(radix) if radix else f.arguments[7], Vectors(f, dtype)
        self.stride = f.binary("mul", self.groups, self.span)
        self.block, backwards = (
            f.binary("mul", self.radix, self.span),
            f.binary("icmp ne", inverse, 0),
        )
        self.origin = f.select(backwards, self.block, constant(0))
        self.step = f.select(backwards, f.binary("sub", 0, self.span), self.span)

    def place(self, k: Integer) -> Value:
        """Of result k, which is not the first."""
        return self.f.binary("add", self.origin, self.f.binary("mul", self.step, k))

    def run(
        self, twiddles: Value, body: Callable[[Value, Value, Callable[..., Any]], None]
    ) -> None:
        """`body(source, target, twisted)` does a butterfly."""
        f, v = self.f, self.v

        def group(p: Value) -> None:
            source = v.at(self.source, f.binary("mul", p, self.span))
            target = v.at(self.target, f.binary("mul", p, self.block))
            own = v.entry(twiddles, f.binary("mul", p, self.radix))

            def twisted(results: Sequence[tuple[Integer, Pair]]) -> list[Pair]:
                kept = [part for _, z in results for part in z]
                made = lambda: [part for k, z in results for part in v.times(z, v.splat(own, k))]
                parts = f.changed_if(f.binary("icmp ne", p, 0), kept, made)
                return list(map(Pair, parts[::2], parts[1::2]))

            f.loop(0, self.span, 1, lambda q: body(v.at(source, q), v.at(target, q), twisted))

        f.loop(0, self.groups, 1, group)


@routine
def _unrolled_pass(name: str, dtype: DType, radix: int) -> Function:
    own = _Pass(name, dtype, radix)
    v, places = own.v, [own.place(k) for k in range(1, radix)]
    reads = [own.f.affine((own.stride, j)) if j else 0 for j in range(radix)]

    def butterfly(source: Value, target: Value, twisted: Callable[..., Any]) -> None:
        first, *others = v.butterfly([v.load(source, at) for at in reads])
        v.store(target, 0, first)
        for place, z in zip(places, twisted(list(enumerate(others, 1)))):
            v.store(target, place, z)

    own.run(own.table, butterfly)
    return own.f


@routine
def _odd_pass(name: str, dtype: DType) -> Function:
    """For any odd radix. Its table starts with the roots for each pair of indices below half."""
    own = _Pass(name, dtype, None)
    f, v, radix = own.f, own.v, own.radix
    end = f.binary("lshr", f.binary("add", radix, 1), 1)

    def butterfly(source: Value, target: Value, twisted: Callable[..., Any]) -> None:
        first, zero = v.load(source), v.number(0)

        def fold(j: Value, *total: Value) -> Pair:
            a, b = (v.load(source, f.binary("mul", i, own.stride)) for i in (j, mirror(j)))
            v.store(folded(j), 0, both := v.both("fadd", a, b))
            v.store(folded(j), 1, v.both("fsub", a, b))
            return v.both("fadd", Pair(*total), both)

        def results(k: Value) -> None:
            row = v.entry(own.table, f.binary("mul", k, end))

            def term(j: Value, *sums: Value) -> list[Value]:
                cos, sin = v.splat(row, j)
                even = v.add_multiple(Pair(*sums[:2]), cos, v.load(folded(j)))
                return [*even, *v.add_multiple(Pair(*sums[2:]), sin, v.load(folded(j), 1))]

            sums, numbers = f.loop(1, end, 1, term, *first, zero, zero), (k, mirror(k))
            pair = v.turned(Pair(*sums[:2]), Pair(*sums[2:]))
            for number, z in zip(numbers, twisted(list(zip(numbers, pair)))):
                v.store(target, own.place(number), z)

        v.store(target, 0, Pair(*f.loop(1, end, 1, fold, *first)))
        f.loop(1, end, 1, results)

    mirror = lambda j: f.binary("sub", radix, j)
    folded = lambda j: v.at(own.spare, f.affine((j, 2)))
    own.run(v.entry(own.table, f.binary("mul", end, end)), butterfly)
    return f


def _passes(length: int) -> list[tuple[int, int, int]]:
    """The radix, groups and span of each."""
    passes, span = [], 1
    for radix in radices(length) or ():
        passes.append((radix, length // (span * radix), span))
        span *= radix
    return passes


def _root_count(radix: int) -> int:
    return (radix + 1) // 2 if radix > _MAX_UNROLLED else 0


def twiddles(length: int, inverse: bool) -> list[np.ndarray]:
    """The tables of the passes, in order."""
    tables = []
    for radix, groups, _ in _passes(length):
        steps = np.arange(_root_count(radix))
        tables.append(roots(np.outer(steps, steps), radix, inverse=True))
        results = np.arange(radix) * (-1 if inverse else 1) % radix
        tables.append(roots(np.outer(np.arange(groups), results), radix * groups, inverse))
    return tables


def work(length: int) -> int:
    return length * sum(4 + radix for radix, _, _ in _passes(length))


def transform(
    v: Vectors, length: int, inverse: bool, table: Value, memory: Sequence[Value]
) -> list[Value]:
    """Transform the first of three areas. The second is as large, and the third has room for
    `MAX_RADIX` + 1 elements. Gives them again, with the one that has the result first."""
    source, target, spare = memory
    for radix, groups, span in _passes(length):
        name = _odd_pass(v.dtype) if _root_count(radix) else _unrolled_pass(v.dtype, radix)
        v.f.call(name, source, target, table, spare, groups, span, int(inverse), radix)
        table = v.entry(table, _root_count(radix) ** 2 + radix * groups)
        source, target = target, source
    return [source, target, spare]


def untangling_twiddles(half: int, inverse: bool) -> np.ndarray:
    """Those up to the middle, of t in X[k] = S + t D, which relates twice the spectrum of a real
    line to that of its pairs as complex numbers, Z. S and D are Z[k] +- conj(Z[half - k])."""
    return roots(2 * np.arange(half // 2 + 1) + half, 4 * half, inverse)


@routine
def untangle(name: str, dtype: DType) -> Function:
    """(line, table, half): apply that relation in place, to elements 0 to `half`."""
    f = Function(name, ("ptr", "ptr", "i64"))
    v, (line, table, half) = Vectors(f, dtype), f.arguments

    def pair(k: Value) -> None:
        op, mirror = f.binary, f.binary("sub", half, k)
        a, b = v.load(line, k), v.load(line, mirror)
        even = Pair(op("fadd", a.re, b.re), op("fsub", a.im, b.im))
        odd = v.times(Pair(op("fsub", a.re, b.re), op("fadd", a.im, b.im)), v.splat(table, k))
        v.store(line, mirror, Pair(op("fsub", even.re, odd.re), op("fsub", odd.im, even.im)))
        v.store(line, k, v.both("fadd", even, odd))

    f.loop(0, f.binary("add", f.binary("lshr", half, 1), 1), 1, pair)
    return f

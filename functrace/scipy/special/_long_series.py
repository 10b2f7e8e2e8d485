"""Hypergeometric functions of Python numbers, in as many decimal digits as their series need.

With large parameters the terms can exceed their sum by thousands of orders of magnitude, and no
recurrence is stable for all signs of the parameters. More digits serve every such case alike.
"""

import bisect
import decimal
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

_MAX_WORK = 10**10  # terms times digits: some tens of seconds
_OVERHEAD = 1000  # what Python spends on a term, in digits
_EXACT = 2200  # digits that hold any sum of doubles
_OUT_OF_RANGE = 1500  # a logarithm, with room for any derivative's step
_NEGLIGIBLE, _FARTHEST = Decimal("1e-600"), Decimal("1e300")
_ZERO, _ONE, _INFINITY = Decimal(0), Decimal(1), Decimal("Infinity")


class TooLongError(Exception):
    """A sum would take minutes or more."""


def _digits(count: int) -> Any:
    limits = {"Emin": decimal.MIN_EMIN, "Emax": decimal.MAX_EMAX}
    return decimal.localcontext(decimal.Context(count, traps=[], **limits))  # type: ignore[arg-type]


def _afford(terms: float) -> None:
    if terms * (decimal.getcontext().prec + _OVERHEAD) > _MAX_WORK:
        raise TooLongError


def _degree(*parameters: Decimal) -> float:
    """The index of the last term before one of these makes a factor zero, or infinity."""
    return min((-int(p) for p in parameters if p <= 0 and p == int(p)), default=math.inf)


def _log_rising(p: Decimal, k: int) -> float:
    """log |p (p + 1) ... (p + k - 1)|, roughly. No factor is zero."""
    if k == 0:
        return 0.0
    if p < 0:
        negative = min(k, math.ceil(-p))
        return _log_rising(-(p + (negative - 1)), negative) + _log_rising(
            p + negative, k - negative
        )
    if p > 10**6 * k:
        return k * math.log(float(p) + k / 2)
    return math.lgamma(float(p) + k) - math.lgamma(max(float(p), 5e-324))


class _Series:
    """The sum over k of x**k / k! times the rising factorials of `above`, over that of `c`."""

    def __init__(self, above: Sequence[Decimal], c: Decimal, x: Decimal) -> None:
        self.above, self.c, self.x, self.degree = above, c, x, _degree(*above)
        self.log_x = float(abs(x).ln(decimal.Context(20)))
        # Terms may fall for long and then rise again. They turn where their ratio is 1 or -1.
        turns = [_ZERO] if self.degree == math.inf else [_ZERO, Decimal(self.degree)]
        factors: Any = (0, 1, *above) if len(above) == 1 else (1, sum(above), math.prod(above))
        for y in x, -x:
            square, linear, constant = (y * f - g for f, g in zip(factors, (1, c + 1, c)))
            root = (linear * linear - 4 * square * constant).sqrt()
            half = -(linear + root.copy_sign(linear)) / 2
            turns += [k for k in (half / square, constant / half) if k.is_finite() and k > 0]
        places = {math.floor(min(k, _FARTHEST)) + step for k in turns for step in (0, 1)}
        self.peaks = {k: self._log_term(k) for k in places}
        self.log_peak = max(self.peaks.values())

    def _log_term(self, k: int) -> float:
        if k > self.degree:
            return -math.inf
        rising = sum(_log_rising(p, k) for p in self.above) - _log_rising(self.c, k)
        return rising + k * self.log_x - math.lgamma(k + 1)

    def length(self) -> int:
        """How many terms matter at the present precision, up to more than can be afforded."""
        floor = self.log_peak - (decimal.getcontext().prec + 10) * math.log(10)
        last = max(k for k, size in self.peaks.items() if size >= floor)
        is_over = lambda k: (
            k > last and all(self._log_term(j) < floor for j in (k, *self.peaks) if j >= k)
        )
        return bisect.bisect(range(_MAX_WORK // _OVERHEAD), False, key=is_over)

    def total(self) -> Decimal:
        _afford(length := self.length())
        term = total = _ONE
        for k in range(length - 1):
            term = (
                term * (math.prod([p + k for p in self.above]) * self.x) / ((self.c + k) * (k + 1))
            )
            total += term
        return total


def _settled(compute: Callable[[], Decimal], log_factor: Decimal, digits: int) -> Decimal:
    """exp(log_factor) * compute(), at a precision that is raised until `digits` of it stay."""
    with _digits(digits):
        factor, precision = log_factor.exp(), digits + 20
        while True:
            with _digits(precision + 20):
                fine = factor * compute()
            with _digits(precision):
                rough = factor * compute()
            size, error = abs(fine), abs(fine - rough)
            # A sum may round to zero twice, so zero is believed only at a great precision.
            is_sure = error < size.scaleb(4 - digits) or size + error < _NEGLIGIBLE
            if is_sure and (size or precision > 1000) or not fine.is_finite():
                return fine
            precision *= 2


def _summed(
    series: _Series, log_factor: Decimal, digits: int, compute: Callable[[], Decimal] | None = None
) -> Decimal:
    """exp(log_factor) times the series, which `compute` may have a quicker way to sum."""
    log_size = series.log_peak + float(log_factor)
    margin = _OUT_OF_RANGE + 1e-6 * abs(float(log_factor))
    if log_size > margin and min(*series.above, series.c, series.x) > 0:
        return _INFINITY
    return _ZERO if log_size < -margin else _settled(compute or series.total, log_factor, digits)


def kummer(a: Decimal, b: Decimal, x: Decimal, digits: int) -> Decimal:
    if not x or _degree(b) < _degree(a):
        return _INFINITY if x else _ONE
    if x < 0 and _degree(a) == math.inf:
        return _summed(_Series([b - a], b, -x), x, digits)  # Kummer's transformation
    return _summed(_Series([a], b, x), _ZERO, digits)


def _near_one(p: Decimal, q: Decimal, c: Decimal, rest: Decimal) -> Decimal:
    """hyp2f1(p, q, c, 1 - rest), by Taylor steps of its differential equation that halve 1 - x."""
    w, precision = Decimal("0.1"), decimal.getcontext().prec
    rising = 3 * int(abs(p) + abs(q) + abs(c))  # for this many terms they may grow
    _afford(14 * (1 - rest.adjusted()) * (rising + 4 * precision))
    value = _Series([p, q], c, 1 - w).total()
    slope = -p * q / c * _Series([p + 1, q + 1], c + 1, 1 - w).total()
    while w > rest:
        end = max(decimal.Context(2).divide(w, 2), rest)
        step, k = end - w, 0
        before, last = value, slope * step
        value, moment = before + last, last
        while k < rising or abs(before) + abs(last) > (abs(value) + abs(moment)).scaleb(-precision):
            drift = (1 - 2 * w) * k + (p + q + 1) * (1 - w) - c
            term = before * ((k + p) * (k + q) * step) - last * (drift * (k + 1))
            before, last = last, term * step / (w * (1 - w) * (k + 1) * (k + 2))
            value, moment, k = value + last, moment + last * (k + 2), k + 1
        w, slope = end, moment / step
    return value


def gauss(a: Decimal, b: Decimal, c: Decimal, x: Decimal, digits: int) -> Decimal:
    if not x or _degree(c) < _degree(a, b):
        return _INFINITY if x else _ONE
    if _degree(a, b) < math.inf:
        return _summed(_Series([a, b], c, x), _ZERO, digits)
    if x > 1 or x == 1 and c <= a + b:
        return Decimal("NaN")
    if x == 1:  # its limit, which it nears as (1 - x)**(c - a - b), or else as 1 - x
        x -= _ONE.scaleb(-min(int(2 * digits / min(c - a - b, _ONE)), _EXACT - 1))
    # Euler's transformation and Pfaff's, each with the power of 1 - x that multiplies it.
    forms: Any = (
        [(a, b, 0), (c - a, c - b, c - a - b)] if x > 0 else [(a, c - b, -a), (b, c - a, -b)]
    )
    with _digits(digits + 20):
        y, rest, log_base = x if x > 0 else x / (x - 1), min(1 - x, 1 / (1 - x)), (1 - x).ln()
        offers = [(_Series([p, q], c, y), power * log_base) for p, q, power in forms]
        series, log_factor = min(offers, key=lambda offer: (offer[0].degree, offer[0].length()))
    p, q = series.above

    def compute() -> Decimal:
        steps = 100 * decimal.getcontext().prec + 30 * (abs(p) + abs(q))  # roughly, their terms
        return (
            series.total() if rest > 0.05 or series.length() < steps else _near_one(p, q, c, rest)
        )

    return _summed(series, log_factor, digits, compute)


def derivative(
    function: Callable[..., Decimal], point: Sequence[float], places: Sequence[int]
) -> float:
    """`function(*point)`, differentiated by its arguments at `places`, by central differences."""

    def differenced(point: list[Decimal], left: Sequence[int]) -> Decimal:
        if not left:
            return function(*point, 22 + 50 * len(places))
        n, step = left[0], steps[left[0]]
        moved = lambda by: differenced([*point[:n], point[n] + by, *point[n + 1 :]], left[1:])
        return (moved(step) - moved(-step)) / (2 * step)

    with _digits(_EXACT):
        # Far less than the distance to a pole or to x = 1, which is at least a double's spacing.
        steps = [_ONE.scaleb(Decimal(v or 1).adjusted() - 28) for v in point]
        return float(differenced(list(map(Decimal, point)), places))

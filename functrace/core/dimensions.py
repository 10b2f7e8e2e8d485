"""Symbolic dimensions: lengths that are unknown while a function is traced for its shapes.

A `Dimension` is a polynomial with integer coefficients, in variables and in the quotients, maxima
and minima that did not simplify. Arithmetic whose result is constant gives a plain `int`.
"""

import collections
import itertools
import math
import operator
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from functrace.core.errors import located

# Every symbolic dimension is taken to be below this, so that its indices fit in 32 bits.
_LIMIT = 2**31 - 1


class InconclusiveDimensionOperation(TypeError, ValueError):
    """The answer depends on the value of a symbolic dimension."""


class Factor(NamedTuple):
    """A variable or an operation, known by its text, with its least and greatest values."""

    text: str
    low: float
    high: float
    operation: str = ""
    operands: tuple[Any, ...] = ()


Term = tuple[Factor, ...]


def _terms(x: Any) -> dict[Term, int]:
    return x.terms if isinstance(x, Dimension) else {(): int(x)}


def _total(terms: Iterable[tuple[Term, int]]) -> Any:
    sums: dict[Term, int] = collections.Counter()
    for term, coefficient in terms:
        sums[tuple(sorted(term, key=operator.itemgetter(0, 1, 2)))] += coefficient
    kept = {term: coefficient for term, coefficient in sums.items() if coefficient}
    return Dimension(kept) if any(kept) else kept.get((), 0)


def _product(x: Any, y: Any) -> Any:
    pairs = itertools.product(_terms(x).items(), _terms(y).items())
    return _total((a + b, m * n) for (a, m), (b, n) in pairs)


def _sum(x: Any, y: Any) -> Any:
    return _total([*_terms(x).items(), *_terms(y).items()])


def _bounds(x: Any) -> tuple[float, float]:
    low = high = 0.0
    for term, coefficient in _terms(x).items():
        ends: Any = [coefficient]
        for factor in term:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in factor[1:3]]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _is_never_negative(x: Any) -> bool:
    """Tries the bounds of the terms, and then replaces an operation with a bound of its own."""
    if _bounds(x)[0] >= 0:
        return True
    for term, weight in _terms(x).items():
        if len(term) != 1 or not term[0].operation:
            continue
        rest, (a, b) = x - _total([(term, weight)]), term[0].operands
        if term[0].operation != "floordiv":
            cases = (_is_never_negative(rest + weight * operand) for operand in (a, b))
            return (any if (term[0].operation == "max") == (weight > 0) else all)(cases)
        if isinstance(b, int):  # a - b < b * (a // b) <= a, and x is an integer
            return _is_never_negative(rest * b + weight * (a - (b - 1) * (weight > 0)) + b - 1)
    return False


def _operation(name: str, x: Any, y: Any, low: float, high: float) -> Any:
    return Dimension({(Factor(f"{name}({x}, {y})", low, high, name, (x, y)),): 1})


def _exact_quotient(x: Any, y: Any) -> Any:
    """x / y by long division, or None if that leaves a remainder."""
    rank = lambda item: (len(item[0]), [factor.text for factor in item[0]][::-1])
    (divisor, scale), quotient = max(_terms(y).items(), key=rank), 0
    while x != 0:
        term, coefficient = max(_terms(x).items(), key=rank)
        left = collections.Counter(term)
        left.subtract(divisor)
        if coefficient % scale or any(count < 0 for count in left.values()):
            return None
        part = _total([(tuple(left.elements()), coefficient // scale)])
        x, quotient = x - part * y, quotient + part
    return quotient


def _quotient(x: Any, y: Any) -> Any:
    if (exact := _exact_quotient(x, y)) is not None:
        return exact
    if y < 0:
        return -x // -y
    (low, high), whole = _bounds(x), 0
    if isinstance(y, Dimension):
        low, high = min(low, 0), max(high, 0)
    else:
        whole = _total((term, coefficient // y) for term, coefficient in _terms(x).items())
        if isinstance(x := x - whole * y, int):
            return whole
        low, high = (end // y if math.isfinite(end) else end for end in _bounds(x))
    return whole + (int(low) if low == high else _operation("floordiv", x, y, low, high))


def is_integer(x: Any) -> bool:
    return isinstance(x, (int, np.integer, Dimension))


def _arithmetic(
    name: str, exact: Callable[[Any, Any], Any] | None = None
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator and its reflection. With anything but an integer, a dimension is an array."""

    def apply(x: Any, y: Any) -> Any:
        if exact and is_integer(x) and is_integer(y):
            return exact(*(z if isinstance(z, Dimension) else int(z) for z in (x, y)))
        if isinstance(x, (tuple, list, str)) or isinstance(y, (tuple, list, str)):
            return NotImplemented
        x, y = (z.__jax_array__() if isinstance(z, Dimension) else z for z in (x, y))
        return getattr(operator, name)(x, y)

    return apply, lambda x, y: apply(y, x)


def _at_least(x: Any, y: Any) -> bool:
    for small, large, answer in (y, x, True), (x + 1, y, False):
        if isinstance(large, int) and large >= _LIMIT or _is_never_negative(large - small):
            return answer
    problem = f"Whether {x} >= {y} depends on the value of a symbolic dimension."
    advice = "Give symbolic_shape a constraint, or use core.max_dim or core.min_dim."
    raise InconclusiveDimensionOperation(located(problem, advice))


class Dimension:
    """A length that is not known. It is `==` only to what it is sure to equal, and so is true.

    `<` and the like raise if the answer depends on its value. In arithmetic with arrays and
    floats, it is a traced integer.
    """

    __slots__ = ("_hash", "terms")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    __add__, __radd__ = _arithmetic("add", _sum)
    __sub__, __rsub__ = _arithmetic("sub", lambda x, y: _sum(x, _product(y, -1)))
    __mul__, __rmul__ = _arithmetic("mul", _product)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _quotient)
    __mod__, __rmod__ = _arithmetic("mod", lambda x, y: x - x // y * y)
    __truediv__, __rtruediv__ = _arithmetic("truediv")
    _array_power, __rpow__ = _arithmetic("pow")
    __ge__ = _arithmetic("ge", _at_least)[0]
    __le__ = _arithmetic("le", lambda x, y: _at_least(y, x))[0]
    __gt__ = _arithmetic("gt", lambda x, y: not _at_least(y, x))[0]
    __lt__ = _arithmetic("lt", lambda x, y: not _at_least(x, y))[0]

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, (int, np.integer)) and exponent >= 0:
            return math.prod([self] * exponent)  # type: ignore[type-var]
        return self._array_power(exponent)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return max_dim(self, -self)

    def __eq__(self, other: object) -> bool:
        if not is_integer(other):
            return NotImplemented
        return isinstance(other, Dimension) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> NoReturn:
        problem = f"This needs a Python integer, but the dimension {self} is symbolic."
        raise InconclusiveDimensionOperation(located(problem))

    def as_array(self, dtype: Any = None, weak: bool = True) -> Any:
        return pkgutil.resolve_name("functrace.export:dimension_value")(self, dtype, weak)

    __jax_array__ = as_array

    def __reduce__(self) -> tuple[Any, ...]:
        return Dimension, (self.terms,)  # the hash of a string differs between processes

    def __repr__(self) -> str:
        parts = []
        for term, coefficient in sorted(self.terms.items(), key=lambda x: (-len(x[0]), str(x[0]))):
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not term else []
            parts += ["-" if coefficient < 0 else "+", "*".join(scale + [f.text for f in term])]
        return " ".join(parts).removeprefix("+ ")


def variable(name: str, low: int = 1, high: float = math.inf) -> Any:
    return low if low == high else Dimension({(Factor(name, low, high),): 1})


def as_dimension(x: Any) -> Any:
    """A length as a Python integer, unless it is symbolic."""
    return x if type(x) is Dimension else operator.index(x)


def is_surely_at_least(x: Any, y: Any) -> bool:
    """x >= y, or False if that is not known."""
    if type(x) is Dimension or type(y) is Dimension:
        return _is_never_negative(x - y)
    return x >= y


def is_surely_below(x: Any, y: Any) -> bool:
    """x < y, or False if that is not known. For checks, and choices that change no shape."""
    if type(x) is Dimension or type(y) is Dimension:
        return _is_never_negative(y - x - 1)
    return x < y


def _extreme(name: str, choose: Callable[..., Any], x: Any, y: Any) -> Any:
    if type(x) is not Dimension and type(y) is not Dimension:
        return choose(x, y)
    for pair in (x, y), (y, x):
        if is_surely_at_least(*pair):
            return pair[name == "min"]
    x, y = sorted([x, y], key=str)
    return _operation(name, x, y, *map(choose, _bounds(x), _bounds(y)))


def max_dim(x: Any, y: Any) -> Any:
    """The greater of two lengths, which may be symbolic."""
    return _extreme("max", max, x, y)


def min_dim(x: Any, y: Any) -> Any:
    """The lesser of two lengths, which may be symbolic."""
    return _extreme("min", min, x, y)


def range_length(start: Any, stop: Any, step: Any = 1) -> Any:
    """`len(range(start, stop, step))`, for arguments that may be symbolic."""
    return max_dim(-((start - stop) // step), 0)


class SymbolicRange(NamedTuple):
    """Stands for a `range` whose start or length is symbolic."""

    start: Any
    step: int
    length: Any


RANGES = range, SymbolicRange


def length_of(positions: range | SymbolicRange) -> Any:
    return len(positions) if isinstance(positions, range) else positions.length


def sliced_range(length: Any, item: slice = slice(None)) -> range | SymbolicRange:
    """`range(length)[item]`, where the length and the bounds may be symbolic."""
    try:
        return range(length)[item]
    except InconclusiveDimensionOperation:
        step = 1 if item.step is None else operator.index(item.step)
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def bound(index: Any, default: Any) -> Any:
        if index is None:
            return default
        index = as_dimension(index)
        return max_dim(index + length, first) if index < 0 else min_dim(index, last)

    start, stop = map(bound, (item.start, item.stop), (first, last)[:: 1 if step > 0 else -1])
    return SymbolicRange(start, step, range_length(start, stop, step))

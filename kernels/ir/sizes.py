"""Numbers that a code generator computes with, but that its code takes at run time.

A generator that is given a `Size` in place of a number runs as usual, on the size's example value.
Meanwhile a `Derivation` records its arithmetic, and the outcome of each comparison as a guard. For
any other numbers that pass the guards, the generator would have taken the same decisions, and so
the same code serves them. Whatever else reads a size, such as `range` or `hash`, pins it: the code
then serves only that value. So a generator that knows nothing of sizes is still right.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

_NUMBERS = (int, float, np.integer, np.floating)
_Operation = Callable[[Any, Any], Any]
# The right operands that leave the left one as it is.
_IDENTITIES: dict[_Operation, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1}


class _Step(NamedTuple):
    """`values[result] = operation(values[left], values[right])`. A guard's must stay as it was."""

    operation: _Operation
    left: int
    right: int
    result: int
    is_guard: bool


class Formula(NamedTuple):
    """What a derivation computed, as a function of the numbers that it was given."""

    values: list[Any]
    inputs: list[int]
    steps: list[tuple[Any, ...]]
    outputs: list[int]

    def __call__(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The outputs for these numbers, or None if a guard fails."""
        values = self.values.copy()
        for place, number in zip(self.inputs, numbers, strict=True):
            values[place] = number
        try:
            for operation, left, right, result, is_guard in self.steps:
                value = operation(values[left], values[right])
                if not is_guard:
                    values[result] = value
                elif value != values[result]:
                    return None
        except ArithmeticError:
            return None
        return [values[place] for place in self.outputs]


class Derivation:
    """The record of one run of a code generator."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._inputs: list[int] = []
        self._steps: list[_Step] = []
        self._known: dict[Any, Any] = {}
        # The sizes that the code reads when it runs, each with the form in which it wants that.
        self.arguments: list[tuple[Size, Any]] = []

    def given(self, example: int | float, factor: int = 1) -> Any:
        """A new input."""
        size = self._size(example)
        size.factor = factor
        self._inputs.append(size.place)
        return size

    def _size(self, example: Any) -> "Size":
        self._values.append(example)
        return Size(self, len(self._values) - 1, example)

    def _place(self, x: Any) -> int:
        if type(x) is Size:
            assert x.derivation is self
            return x.place
        if (key := (type(x), x)) not in self._known:
            self._known[key] = self._size(x).place
        return self._known[key]

    def apply(self, operation: _Operation, a: Any, b: Any, is_guard: bool = False) -> "Size":
        key = operation, self._place(a), self._place(b)
        if (size := self._known.get(key)) is None:
            size = self._known[key] = self._size(operation(example_of(a), example_of(b)))
            self._steps.append(_Step(*key, size.place, is_guard))
        return size

    def formula(self, results: Sequence[Any]) -> Formula:
        """It gives the `results`, and then the arguments."""
        outputs = [self._place(_plain(x)) for x in (*results, *(x for x, _ in self.arguments))]
        needed, steps = set(outputs), []
        for step in reversed(self._steps):
            if step.is_guard or step.result in needed:
                needed.update((step.left, step.right))
                steps.append(tuple(step))
        return Formula(self._values, self._inputs, steps[::-1], outputs)


def _plain(x: Any) -> Any:
    return x.example if type(x) is Size and x.is_pinned else x


def _record(operation: _Operation, a: Any, b: Any, is_guard: bool) -> Any:
    if not isinstance(a, (Size, *_NUMBERS)) or not isinstance(b, (Size, *_NUMBERS)):
        return NotImplemented
    a, b = _plain(a), _plain(b)
    if type(a) is not Size and operation in (operator.add, operator.mul):
        a, b = b, a
    if type(a) is not Size and type(b) is not Size:
        return operation(a, b)
    if type(b) is int and _IDENTITIES.get(operation) == b:
        return a
    if operation is operator.mul and type(b) is int and not b and type(a.example) is int:
        return 0
    result = (a if type(a) is Size else b).derivation.apply(operation, a, b, is_guard)
    return result.example if is_guard else result


def _arithmetic(operation: _Operation) -> tuple[_Operation, _Operation]:
    """An operator and its reflection."""
    return (
        lambda a, b: _record(operation, a, b, False),
        lambda a, b: _record(operation, b, a, False),
    )


def _comparison(operation: _Operation) -> _Operation:
    return lambda a, b: _record(operation, a, b, True)


def _bit_length(x: int, _: int) -> int:
    return x.bit_length()


class Size:
    """An integer or a float. It is a subclass of neither, as C code could then read it unseen."""

    __slots__ = ("derivation", "example", "factor", "is_pinned", "place")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, derivation: Derivation, place: int, example: Any) -> None:
        self.derivation, self.place, self.example = derivation, place, example
        # From then on it acts as a plain number, and so may be a key of a cache that outlives it.
        self.is_pinned = False
        self.factor = 1  # a guess at what divides its other values too

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return greatest(self, -self)

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> Any:
        return _record(_bit_length, self, 0, False)

    def pinned(self) -> Any:
        """Its value, which the code then requires."""
        _record(operator.eq, self, self.example, True)
        self.is_pinned = True
        return self.example

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)

    def __repr__(self) -> str:
        return repr(self.pinned())

    def as_argument(self, form: Hashable) -> int:
        """Have it passed when the code runs. Returns its position in `Derivation.arguments`."""
        arguments = self.derivation.arguments
        for position, (size, known) in enumerate(arguments):
            if size is self and known == form:
                return position
        arguments.append((self, form))
        return len(arguments) - 1


def varies(x: Any) -> bool:
    """Whether it is known only at run time. Testing such a number in Python makes a guard."""
    return type(x) is Size and not x.is_pinned


def require(holds: bool) -> None:
    """For a comparison that is there to make a guard. Unlike `assert`, it is never skipped."""
    if not holds:
        raise AssertionError("A size does not pass its own guard.")


def is_always(x: Any, value: int) -> bool:
    """`x == value` with no guard, for leaving out code that would do nothing."""
    return not varies(x) and x == value


def example_of(x: Any) -> Any:
    """A number's present value with no guard, so only for choices that change no result."""
    return x.example if type(x) is Size else x


def key_of(x: Any) -> Hashable:
    """A key that pins nothing. Sizes with equal keys are equal, but not the other way round."""
    return (Size, x.place) if varies(x) else _plain(x)


def least(a: Any, b: Any) -> Any:
    """`min` with no guard."""
    return _record(min, a, b, False)


def greatest(a: Any, b: Any) -> Any:
    """`max` with no guard."""
    return _record(max, a, b, False)

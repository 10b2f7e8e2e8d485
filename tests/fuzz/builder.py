"""The state of a listing while it is drawn: the values in scope, and ways to find or make one."""

import contextlib
import itertools
import math
import random

import functrace as ft
from tests.fuzz.listing import COMPLEX, FLOATS, INTEGERS, Body, Input, Line, Value, names_in
from tests.fuzz.namespace import NAMES

MAX_ELEMENTS = 150_000
_SHORT = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8]
_MEDIUM = [9, 12, 15, 16, 17, 24, 31, 32, 33, 40, 48, 64, 65]
_LONG = [100, 128, 130, 256, 257, 300, 513, 1000, 1024, 4099, 10_000, 40_000, 70_001]
_MIXTURES = [
    [_SHORT] * 4,
    [_SHORT] * 3 + [_MEDIUM] * 2,
    [_SHORT] * 3 + [_MEDIUM, _LONG, _LONG],
    [_SHORT, _MEDIUM, _MEDIUM, range(9, 70)],
    [_SHORT, _MEDIUM, range(40, 300), range(40, 300), [64, 96, 128, 256, 1700, 2048]],
]
_DIVISIBLE = [[2, 4, 6], [4, 8, 12], [8, 12, 16, 24], _SHORT]


class Unsuitable(Exception):
    """The operation cannot be drawn here."""


def require(condition):
    if not condition:
        raise Unsuitable


class Builder:
    """A `smooth` listing has only float64 for floats, with no ties or edges in their data.

    Most lengths of a `divisible` one can be split among the devices of a small mesh.
    """

    def __init__(self, seed, smooth=False, divisible=False):
        self.random = random.Random(seed)
        self.choice, self.integer, self.smooth = self.random.choice, self.random.randint, smooth
        self._numbers = itertools.count(1000 * seed)  # names seed the data, so they all differ
        self.inputs, self.lines, self.scope = [], [], []
        self.depth, self.passes, self.lanes = 0, 1, 1

        pools = _DIVISIBLE if divisible else self.choice(_MIXTURES)
        self._lengths = [self.choice(_SHORT if smooth else pool) for pool in pools]
        self._lengths += [0] * self.chance(0.04)
        floats = ["float32"] * 8 + [*FLOATS, "float64", *COMPLEX]
        self.float = "float64" if smooth else self.choice(floats)
        other = self.choice(INTEGERS + FLOATS * (not smooth))
        main = self.float if smooth or self.chance(0.75) else self.choice(INTEGERS)
        self._dtypes = [main] * 6 + [self.float, other, "int32", "bool"]
        rough = not smooth and self.float not in COMPLEX
        self._flavours = self.choice([["plain"], ["plain", "ties"], ["plain", "ties", "edges"]])
        self._flavours = self._flavours if rough else ["plain"]
        self._passings = ["argument"] * 8 + ["constant"] + ["donated"] * self.choice([0, 0, 12])

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items):
        return tuple(item for item in items if self.chance(0.5))

    def shuffled(self, items):
        return tuple(self.random.sample(list(items), len(items)))

    def length(self, most=MAX_ELEMENTS):
        return self.choice([n for n in self._lengths if n <= most] or [1])

    def dtype(self):
        return self.choice(self._dtypes)

    @property
    def room(self):
        """The most elements in one value, which keeps nested loops and maps quick."""
        return MAX_ELEMENTS // (self.lanes * max(self.passes // 4, 1))

    def shape(self, ndim=None):
        shape = []
        for _ in range(self.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]) if ndim is None else ndim):
            shape.append(self.length(self.room // max(math.prod(shape), 1)))
        return self.shuffled(shape)

    def named(self, shape, dtype):
        return Value(f"v{next(self._numbers)}", tuple(shape), dtype)

    def input(self, shape, dtype):
        require(math.prod(shape) <= MAX_ELEMENTS)
        value = self.named(shape, dtype)
        flavours = ["plain", "ties", "edges"] if dtype in INTEGERS else self._flavours
        flavour = "plain" if self.smooth else self.choice(flavours)
        self.inputs.append(Input(value, flavour, self.choice(self._passings)))
        return value

    def visible(self):
        return [x.value for x in self.inputs] + self.scope

    def recent(self, values):
        return values[-1 - min(int(self.random.expovariate(0.7)), len(values) - 1)]

    def pick(self, dtypes=None, ndim=0):
        """A value of one of these types, with at least `ndim` axes."""
        values = [x for x in self.visible() if x.ndim >= ndim and x.size <= self.room]
        x = self.recent(values) if values else self.input(self.shape(ndim), self.dtype())
        if dtypes is None or x.dtype in dtypes:
            return x
        return self.cast(x, next((d for d in self._dtypes if d in dtypes), dtypes[0]))

    def cast(self, x, dtype):
        source = f"{x}.real" if x.dtype in COMPLEX and dtype not in COMPLEX else x
        return x if x.dtype == dtype else self.emit(f"{source}.astype('{dtype}')")

    def like(self, shape, dtype):
        """A value of exactly this type: one in scope, a view of one, or a new input."""
        shape, size = tuple(shape), math.prod(shape)
        same = [x for x in self.visible() if x.shape == shape]
        if same and self.chance(0.7):
            return self.cast(self.choice([x for x in same if x.dtype == dtype] or same), dtype)
        turned = [x for x in self.visible() if x.size == size and x.dtype == dtype]
        if turned and self.chance(0.5):
            return self.emit(f"{self.choice(turned)}{self.choice(['', '.T'])}.reshape({shape})")
        if self.chance(0.15):
            return self.emit(f"{self.input(shape[::-1], dtype)}.T")
        return self.input(shape, dtype)

    def partner(self, x, dtype=None):
        """A value that broadcasts to the shape of `x`."""
        shape = x.shape
        if self.chance(0.35):
            shape = [self.choice([1, n]) for n in shape[self.integer(0, x.ndim) :]]
        return self.like(shape, dtype or x.dtype)

    def emit(self, text):
        """Add a line with one result."""
        known = {x.name: x for x in self.visible()}
        operands = [known[name] for name in names_in(text)]
        function = eval(f"lambda {', '.join(map(str, operands))}: {text}", NAMES)
        result = ft.eval_shape(function, *(ft.ShapeDtypeStruct(*x[1:]) for x in operands))
        require(math.prod(result.shape) <= self.room)
        dtype = result.dtype.name
        dtype = "float64" if self.smooth and dtype in FLOATS else dtype
        if result.weak_type or dtype != result.dtype.name:
            text = f"({text}).astype('{dtype}')"
        return self.add(text, [(result.shape, dtype)])[0]

    def add(self, text, types, bodies=()):
        targets = tuple(self.named(*type) for type in types)
        require(targets and all(x.size <= MAX_ELEMENTS for x in targets))
        self.lines.append(Line(targets, text, tuple(bodies)))
        self.scope += targets
        return targets

    @contextlib.contextmanager
    def _nested(self, parameters, passes, lanes):
        before = self.lines, self.scope, self.depth, self.passes, self.lanes
        self.lines, self.scope, self.depth = [], self.scope + list(parameters), self.depth + 1
        self.passes, self.lanes = self.passes * max(passes, 1), self.lanes * max(lanes, 1)
        try:
            yield
        finally:
            self.lines, self.scope, self.depth, self.passes, self.lanes = before

    def body(self, types, fill, passes=1, lanes=1):
        """A function of these (shape, dtype) pairs. `fill(*parameters)` gives its results."""
        parameters = tuple(self.named(*type) for type in types)
        with self._nested(parameters, passes, lanes):
            results = tuple(fill(*parameters))
            return Body(f"f{next(self._numbers)}", parameters, tuple(self.lines), results)

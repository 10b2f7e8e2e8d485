"""A random program as lines of Python, so that a failure prints as a script that shows it."""

import math
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = ("float32", "float64", "float16", "bfloat16")
COMPLEX = ("complex64", "complex128")
INTEGERS = ("int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64")
REAL = FLOATS + INTEGERS
NUMBERS = REAL + COMPLEX
ALL = (*NUMBERS, "bool")

_NAME = re.compile(r"\bv\d+\b")


class Value(NamedTuple):
    name: str
    shape: tuple
    dtype: str

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    def __str__(self):
        return self.name


class Line(NamedTuple):
    """`targets = text`, after the definitions of `bodies`. With bodies, `text` gives a sequence."""

    targets: tuple
    text: str
    bodies: tuple = ()


class Body(NamedTuple):
    """A function that returns a tuple, and may read any value defined before it."""

    name: str
    parameters: tuple
    lines: tuple
    results: tuple


class Input(NamedTuple):
    """`flavour` is one that `sample` knows. `passing` is "argument", "donated" or "constant"."""

    value: Value
    flavour: str = "plain"
    passing: str = "argument"


class Listing(NamedTuple):
    inputs: tuple
    lines: tuple
    results: tuple

    @property
    def arguments(self):
        return [x for x in self.inputs if x.passing != "constant"]

    def __str__(self):
        main = Body("main", tuple(x.value for x in self.arguments), self.lines, self.results)
        samples = [
            f"{name} = sample({name[1:]}, {shape}, {dtype!r}, {flavour!r})  # {passing}"
            for (name, shape, dtype), flavour, passing in self.inputs
        ]
        return "\n".join([*samples, *_definition(main, "")])


def listed(values):
    """The values as the inside of a tuple."""
    return "".join(f"{value}, " for value in values).rstrip()


def _definition(body, indent):
    yield f"{indent}def {body.name}({', '.join(map(str, body.parameters))}):"
    for targets, text, bodies in body.lines:
        for inner in bodies:
            yield from _definition(inner, indent + "    ")
        types = " ".join(f"{x.dtype}{list(x.shape)}" for x in targets)
        yield f"{indent}    {listed(targets) if bodies else targets[0]} = {text}  # {types}"
    yield f"{indent}    return ({listed(body.results)})"


def names_in(text):
    return list(dict.fromkeys(_NAME.findall(text)))


def _live_lines(lines, live):
    kept = []
    for line in reversed(lines):
        if any(target.name in live for target in line.targets):
            live.update(names_in(line.text), (x.name for body in line.bodies for x in body.results))
            bodies = tuple(b._replace(lines=_live_lines(b.lines, live)) for b in line.bodies)
            kept.append(line._replace(bodies=bodies))
    return tuple(kept[::-1])


def without_dead_lines(listing):
    live = {value.name for value in listing.results}
    lines = _live_lines(listing.lines, live)
    return Listing(tuple(x for x in listing.inputs if x.value.name in live), lines, listing.results)


def sample(seed, shape, dtype, flavour):
    """Data that is "plain", or full of "ties", or sprinkled with "edges" such as NaN."""
    random, type = np.random.default_rng(seed), np.dtype(getattr(ml_dtypes, dtype, dtype))
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    if dtype in COMPLEX:
        return np.asarray(random.normal(size=shape) + 1j * random.normal(size=shape), type)
    if dtype in INTEGERS:
        least, greatest = np.iinfo(type).min, np.iinfo(type).max
        reach = 3 if flavour == "ties" else 40
        data = random.integers(max(least, -reach // 4), reach, shape, type)
        edges = [
            least,
            least + 1,
            greatest,
            greatest // 2 + 1,
            max(least, -1),
            0,
            8 * type.itemsize,
        ]
    else:
        data = random.normal(size=shape)
        data = np.round(2 * data) / 2 if flavour == "ties" else data
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]
    data = np.array(data).astype(type)
    if flavour == "edges" and data.size:
        count = 1 + min(data.size // 3, 12)
        places = random.integers(data.size, size=count)
        data.flat[places] = random.choice(np.array(edges, type), count)
    return data

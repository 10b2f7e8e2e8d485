"""Whether two runs differ by more than rounding can explain.

No fixed tolerance suits a random program. So the reference runs again with a little noise in the
operands and results of each operation that rounds, and each element may differ by a few times as
much as that noise has moved it. Operations that do not round get none, and must be exact.
"""

import contextlib
import math
from unittest import mock

import ml_dtypes
import numpy as np

from functrace.core import dtypes
from functrace.core.array import ConcreteArray
from functrace.core.primitive import Primitive, state

_EXACT = {"select", "neg", "sign", "floor", "ceil", "round", "eq", "ne", "lt", "le", "bitcast"}
_EXACT |= {"broadcast", "reshape", "transpose", "flip", "slice", "pad", "concat", "unfold", "iota"}
_EXACT |= {"gather", "argsort", "arg_reduce", "barrier", "real", "imag", "complex", "stop_gradient"}
_EXACT |= {"max", "min", "convert"}
# Sums may be reordered, and the larger of the two zeros is either.
_ANY_ZERO = {"reduce", "cumulative", "accumulate", "max", "min", "scatter", "fold"}
_FLUSHED = 1e-33  # on a GPU, attention's subnormal weights count as zero
_TRIALS, _MARGIN = 40, 4


def _wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype in dtypes.COMPLEX else np.float64)


def _shaken(x, random, rounds, any_zero):
    """`rounds` is how many roundings' worth of noise to add."""
    if x.dtype not in dtypes.INEXACT:
        return x
    data, info = _wide(x.buffer), ml_dtypes.finfo(x.dtype)
    if rounds:
        noise = random.uniform(-1, 1, x.shape) + random.uniform(-1, 1)
        if x.dtype in dtypes.COMPLEX:
            noise = noise + 1j * random.uniform(-2, 2, x.shape)
        step = np.maximum(abs(data) * float(info.eps), float(info.smallest_subnormal))
        movable = np.isfinite(data) & (data != 0)
        data = np.where(
            movable, data + noise * step * (1 if x.dtype in dtypes.HALF else 2 * rounds), data
        )
    if any_zero or rounds and x.dtype in dtypes.COMPLEX:
        data = np.where((data == 0) & (random.random(x.shape) < 0.5), -data, data)
    return ConcreteArray(data.astype(x.dtype), x.type)


def _terms(name, operands, params):
    """The most terms that an operation adds into one element."""
    if name == "scatter":
        return 1 if params["unique"] else operands[2].size
    summed = {"reduce": params.get("axes"), "cumulative": [params.get("axis")], "matmul": [-1]}
    return math.prod(operands[0].shape[axis] for axis in summed.get(name, ()))


@contextlib.contextmanager
def _noise(seed):
    random, bind = np.random.default_rng(seed), Primitive.apply

    def noisy(primitive, operands, params):
        name, op = primitive.name, params.get("op") or params.get("combine")
        rounds = name not in _EXACT and op not in ("max", "min", "set")
        any_zero = op != "set" and (name in _ANY_ZERO or rounds and not primitive.pointwise)
        if state.trace is not None or primitive.runs_programs or not (rounds or any_zero):
            return bind(primitive, operands, params)
        terms = _terms(name, operands, params)
        rounds *= 1 + terms**0.5 / 8
        # Now and then an operand is left alone, as `x - x` or `pow(-1, 2)` would never recover.
        operands = [_shaken(x, random, rounds * (seed % 4 > 0), False) for x in operands]
        rounds += bool(rounds) * min(terms, 512) / 32  # small terms added in turn may all be lost
        return [_shaken(x, random, rounds, any_zero) for x in bind(primitive, operands, params)]

    with mock.patch.object(Primitive, "apply", noisy):
        yield


def _distance(x, y):
    """Zero only where the two are the same, and infinite where just one is finite."""
    x, y = np.asarray(x), np.asarray(y)
    if x.dtype not in dtypes.INEXACT:
        return np.where(x == y, 0, np.inf)
    x, y = _wide(x), _wide(y)
    if x.dtype in dtypes.COMPLEX:  # there is one complex infinity, and it shades into NaN
        x, y = (np.where(np.isfinite(z), z, np.nan) for z in (x, y))
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    other_zero = (x == 0) & (np.signbit(x.real) != np.signbit(y.real)) & np.isrealobj(x)
    gap = np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf)
    return np.where(same, other_zero * 5e-324, gap)


def _unexplained(error, noise, expected):
    """Where noise swamps a value, a pole may be within reach, and so may NaN."""
    swamped = np.isinf(error) & (noise > 1 + abs(_wide(expected)))
    return (error > _MARGIN * noise + _FLUSHED * (noise > 1e-60)) & ~swamped


@np.errstate(all="ignore")
def difference(found, expected, run_reference):
    """A description of the first result that rounding cannot explain, or None."""
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"result {number} is {x.type}, not {y.type}"
    errors = list(map(_distance, found, expected))
    allowed = [np.zeros_like(error) for error in errors]
    for trial in range(_TRIALS + 1):
        wrong = list(map(_unexplained, errors, allowed, expected))
        if not any(flags.any() for flags in wrong):
            return None
        with _noise(trial):
            allowed = list(map(np.maximum, allowed, map(_distance, run_reference(), expected)))
    number, flags = next((n, flags) for n, flags in enumerate(wrong) if flags.any())
    place = tuple(map(int, np.argwhere(flags)[0]))
    x, y = (np.asarray(results[number])[place] for results in (found, expected))
    return (
        f"result {number} has {x} at {place}, not {y} (noise {allowed[number][place]:.2g}); "
        f"{flags.sum()} of {flags.size} are wrong"
    )

"""One row of the operation table. Every module of `tests/ops/tables` lists its rows in `SPECS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
INTEGERS = (np.int32, np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64)
COMPLEX = (np.complex64, np.complex128)


@dataclass(frozen=True)
class OpSpec:
    """`fn(*arrays)` must equal `reference(*numpy_arrays)`; either may return a pytree.

    samples(make): a list of argument tuples, drawn from a `Maker`. The first is the one that is
        differentiated and mapped, so it should be small, of odd lengths, and away from kinks.
    dtypes: the element types to try. The first gets every check.
    differentiable: whether to check derivatives with respect to the inexact arguments.
    bad_inputs: (arguments, error class, pattern of its message) for calls that must raise.
    tolerance: a factor on the element type's usual tolerance, for ill-conditioned operations.
    """

    name: str
    fn: Callable
    reference: Callable
    samples: Callable
    dtypes: Sequence = (np.float32,)
    differentiable: bool = True
    bad_inputs: Sequence = ()
    tolerance: float = 1.0


class Maker:
    """Seeded NumPy arrays of the element type under test."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)

    def __call__(self, *shape, low=-2.0, high=2.0):
        """Uniform values. Integers span four times the range, and unsigned ones start at 0."""
        draw = lambda: self.rng.uniform(low, high, shape)
        if self.dtype.kind == "b":
            return np.asarray(draw() > (low + high) / 2)
        if self.dtype.kind in "iu":
            values = np.ceil(4 * draw())
            return np.asarray(np.abs(values) if self.dtype.kind == "u" else values).astype(
                self.dtype
            )
        return np.asarray(draw() + 1j * draw() if self.dtype.kind == "c" else draw()).astype(
            self.dtype
        )

    def indices(self, *shape, low=0, high):
        return np.asarray(self.rng.integers(low, high, shape), np.int32)

    def mask(self, *shape):
        return np.asarray(self.rng.random(shape) < 0.5)

    def extremes(self):
        """The values at which arithmetic goes wrong: zeros, limits, infinities and NaN."""
        if self.dtype.kind in "iu":
            info = np.iinfo(self.dtype)
            return np.array(
                [0, 1, info.max, info.min, info.max - 1, max(info.min, -1), 7], self.dtype
            )
        if self.dtype.kind in "bc":
            return np.array([0, 1, 1, 0, -1, 1, 0]).astype(self.dtype)
        return np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan], self.dtype)

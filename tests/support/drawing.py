"""Hypothesis strategies. Shapes are fixed, so that a property compiles once."""

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as stnp

seeds = st.integers(0, 2**31 - 1)


def given(*strategies):
    settings = hypothesis.settings(max_examples=12, derandomize=True, deadline=None, database=None)
    return lambda test: settings(hypothesis.given(*strategies)(test))


def number(low, high):
    return st.floats(float(np.float32(low)), float(np.float32(high)), width=32).map(np.float32)


def floats(*shape, low=-4, high=4):
    """Hypothesis's own arrays are rich in zeros, ties and bounds. Half the draws are generic."""
    uniform = lambda seed: np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)
    return seeds.map(uniform) | stnp.arrays(np.float32, shape, elements=number(low, high))


def integers(*shape, high):
    generic = lambda seed: np.random.default_rng(seed).integers(0, high, shape, np.int32)
    return seeds.map(generic) | stnp.arrays(np.int32, shape, elements=st.integers(0, high - 1))

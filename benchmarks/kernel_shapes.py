"""Small programs over a sweep of shapes and types, for the GPU's schedules and their cost model."""

import ml_dtypes
import numpy as np

import functrace as ft
import functrace.numpy as jnp

SHAPES = [(3, 700_001), (61, 9000), (777, 130), (4099, 2047), (20_000, 768), (500_003, 10)]
SHAPES += [(2_000_000, 3), (150, 150), (512, 50_257)]


def transposed(x):
    return x.T * 2


def row_softmax(x):
    return ft.nn.softmax(x.astype(np.float32)).astype(x.dtype)


def column_softmax(x):
    return ft.nn.softmax(x.astype(np.float32), 0).astype(x.dtype)


def sums(x):
    return x.sum(0), (x * x).sum(1)


def row_argmax(x):
    return x.argmax(1)


def stencil(x):
    p = jnp.pad(x, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * x


def scaled(x):
    return jnp.tanh(x * x[0] + x[:, :1])


def middle_sums(x):
    blocks = x.ravel()[: x.size // 385 * 385].reshape(-1, 11, 35)
    return blocks.sum(1), blocks.max((0, 2))


def distances(x):
    points = x.ravel()[: min(x.size, 60_000) // 6 * 6].reshape(-1, 6).astype(np.float32)
    return jnp.exp(-((points[:, None] - points[:999]) ** 2).sum(-1)).sum(1)


def running_sums(x):
    return x.cumsum(0), x.cumsum(1)


FUNCTIONS = [transposed, row_softmax, column_softmax, sums, row_argmax, stencil, scaled]
FUNCTIONS += [middle_sums, distances, running_sums]


def cases(function):
    """The types of its argument. The shapes take turns at half precision."""
    turn = FUNCTIONS.index(function)
    for number, shape in enumerate(SHAPES):
        dtype = ml_dtypes.bfloat16 if (number + turn) % 3 == 0 else np.float32
        yield ft.ShapeDtypeStruct(shape, dtype)

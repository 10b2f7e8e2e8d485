"""lax: products, convolutions and pooling."""

import functools

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

from functrace import lax
from tests.ops.spec import FLOATS, OpSpec

NUMBERS = (*FLOATS, np.complex64, np.int32)


def convolution(name, x_shape, w_shape, strides, edges, spacings=None, dilations=None, groups=1):
    """A row for one channels-first convolution, against a sum over the taps of its kernel."""
    ones = (1,) * len(strides)

    def reference(x, w):
        gaps, steps = spacings or ones, dilations or ones
        shape = [(n - 1) * gap + 1 for n, gap in zip(x.shape[2:], gaps)]
        spread = np.zeros((*x.shape[:2], *shape), x.dtype)
        spread[(..., *(slice(None, None, gap) for gap in gaps))] = x
        spread = np.pad(spread, [(0, 0), (0, 0), *edges])
        spans = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], steps)]
        windows = sliding_window_view(spread, spans, range(2, x.ndim))
        windows = windows[(..., *(slice(None, None, step) for step in (*strides, *steps)))]
        places, taps = "xyz"[: len(ones)], "uvw"[: len(ones)]
        parts = zip(np.split(windows, groups, 1), np.split(w, groups))
        formula = f"nc{places}{taps},oc{taps}->no{places}"
        return np.concatenate([np.einsum(formula, *part) for part in parts], 1)

    return OpSpec(
        name,
        lambda x, w: lax.conv_general_dilated(
            x, w, strides, edges, spacings, dilations, None, groups
        ),
        reference,
        lambda make: [(make(*x_shape), make(*w_shape)), (make(0, *x_shape[1:]), make(*w_shape))],
        NUMBERS,
        bad_inputs=[((np.ones((1, 7, *x_shape[2:])), np.ones(w_shape)), ValueError, "7 channels")],
    )


def pooling(name, computation, start, reduce, size, stride):
    def reference(x):
        x = np.pad(x, [(1, 0), (0, 1), (0, 0)], constant_values=start)
        return reduce(sliding_window_view(x, (size, size), (0, 1))[::stride, ::stride], (3, 4))

    window = ((size, size, 1), (stride, stride, 1), [(1, 0), (0, 1), (0, 0)])
    return OpSpec(
        name,
        lambda x: lax.reduce_window(x, start, computation, *window),
        reference,
        lambda make: [(make(6, 7, 2),), (np.resize(make.extremes(), (5, 9, 1)),)],
        FLOATS,
    )


def block_masked(a, b, size, out, lhs, rhs):
    def masked(x, mask):
        if mask is None:
            return x
        mask = mask.repeat(size, -2).repeat(size, -1)[..., : x.shape[-2], : x.shape[-1]]
        return np.where(mask, x, 0) if mask.dtype == bool else x * mask

    return masked(masked(a, lhs) @ masked(b, rhs), out)


def block_masked_samples(make):
    hidden = make(4, 4)
    hidden[:2] = np.nan if make.dtype.kind != "i" else 1
    return [
        (make(5, 3), make(3, 7), 2, make.mask(3, 4), make(3, 2), make.mask(2, 4)),
        (make(2, 1, 5, 3), make(3, 7), 4, make(3, 2, 2), make.mask(2, 1), None),
        (hidden, make(4, 4), 2, None, np.array([[False, False], [True, True]]), None),
        (make(99, 70) / 4, make(70, 130) / 4, 32, make.mask(4, 5), make.mask(4, 3), None),
    ]


def gathered(a, b, lhs, rhs):
    pick = lambda x, indices: x if indices is None else x.reshape(-1, *x.shape[-2:])[indices]
    return pick(a, lhs) @ pick(b, rhs)


def gathered_samples(make):
    return [
        (make(2, 2, 5, 3), make(3, 3, 2), make.indices(2, 1, high=4), make.indices(3, high=3)),
        (make(5, 1, 3), make(3, 3, 2), None, make.indices(5, low=-3, high=3)),
        (make(3, 2, 3), make(3, 2), make.indices(4, high=3), None),
        (make(3, 2, 3), make(3, 2), make.indices(0, high=3), None),
    ]


def ragged(a, b, sizes):
    return np.stack(
        [row @ matrix for row, matrix in zip(a, [*b.repeat(sizes, 0), *[0 * b[0]] * 99])]
    )


def segmented(a, b, segments):
    products = [a[:, i:j] @ b[i:j] for i, j in segments.reshape(-1, 2)]
    return np.reshape(products, (*segments.shape[:-1], len(a), b.shape[1]))


def hadamard(x):
    """For orders 12, 20 and 28, tests/api/test_lax.py checks the matrix itself."""
    return x @ scipy.linalg.hadamard(x.shape[-1]) / np.sqrt(x.shape[-1])


SPECS = [
    OpSpec(
        "dot_general",
        lambda a, b: lax.dot_general(a, b, (((0, 3), (2, 0)), ((2,), (1,))), lax.Precision.HIGHEST),
        functools.partial(np.einsum, "imbj,jbin->bmn"),
        lambda make: [(make(3, 2, 2, 3), make(3, 2, 3, 5))],
        NUMBERS,
        bad_inputs=[((np.ones((3, 2, 2, 3)), np.ones((4, 2, 3, 5))), TypeError, "summed axes")],
    ),
    OpSpec(
        "dot",
        lambda a, b: [lax.dot(a[0], b[0]), lax.dot(a[0], b[0, :, 0]), lax.batch_matmul(a, b)],
        lambda a, b: [a[0] @ b[0], a[0] @ b[0, :, 0], a @ b],
        lambda make: [(make(2, 3, 5), make(2, 5, 3))],
    ),
    OpSpec(
        "addmm",
        lambda c, a, b: lax.addmm(c, a, b, 2, -3),
        lambda c, a, b: 2 * a @ b - 3 * c,
        lambda make: [(make(3), make(2, 3, 5), make(5, 3))],
        bad_inputs=[
            ((np.ones((2, 3, 3)), np.ones((3, 5)), np.ones((5, 3))), TypeError, "broadcast")
        ],
    ),
    OpSpec("block_masked_mm", lax.block_masked_mm, block_masked, block_masked_samples, FLOATS[:3]),
    OpSpec("gather_mm", lax.gather_mm, gathered, gathered_samples, NUMBERS),
    OpSpec(
        "gather_mm_tiled",
        lambda a, b, rhs: lax.gather_mm(a, b, None, rhs),
        lambda a, b, rhs: a @ b[rhs],
        lambda make: [
            (make(n, 1, 32) / 4, make(2, 32, 33) / 4, make.indices(n, high=2)) for n in (21, 400)
        ],
    ),
    OpSpec(
        "ragged_dot",
        lax.ragged_dot,
        ragged,
        lambda make: [
            (make(7, 3), make(3, 3, 2), make.indices(3, high=3)),
            (make(70, 32) / 4, make(3, 32, 32) / 4, np.array([41, 0, 20], np.int32)),
        ],
    ),
    OpSpec(
        "segmented_mm",
        lax.segmented_mm,
        segmented,
        lambda make: [
            (make(2, 29), make(29, 3), np.sort(make.indices(3, 2, high=30))),
            (make(2, 19), make(19, 3), np.moveaxis(np.indices((21, 21), np.int32), 0, -1)),
            (make(50, 300) / 4, make(300, 60) / 4, make.indices(7, 2, high=300)),
            (make(2, 3), make(3, 2), np.array([1, 3], np.uint32)),
        ],
        NUMBERS,
    ),
    OpSpec(
        "hadamard_transform",
        lax.hadamard_transform,
        hadamard,
        lambda make: [(make(3, 8),), (make(2, 512),), (make(1),)],
        FLOATS,
        bad_inputs=[((np.ones(36),), ValueError, "power of two")],
    ),
    convolution("conv_1d", (2, 3, 7), (2, 3, 3), (1,), [(1, 2)], dilations=(2,)),
    convolution("conv_grouped", (2, 4, 5, 4), (6, 2, 3, 2), (2, 1), [(1, 1), (0, 1)], groups=2),
    convolution("conv_depthwise", (2, 3, 5, 4), (6, 1, 2, 3), (1, 1), [(0, 0), (1, 1)], groups=3),
    convolution("conv_depthwise_strided", (2, 3, 8), (3, 1, 3), (2,), [(0, 0)], groups=3),
    convolution(
        "conv_upsampling", (1, 4, 3, 2), (2, 2, 3, 2), (1, 1), [(2, 1), (1, 3)], (2, 3), groups=2
    ),
    convolution("conv_3d", (1, 2, 4, 3, 3), (3, 2, 2, 1, 2), (3, 1, 1), [(0, 1)] * 3, (1, 2, 1)),
    pooling("max_pool", lax.max, -np.inf, np.max, 2, 2),
    pooling("min_pool_overlapping", lax.min, np.inf, np.min, 3, 2),
    pooling("max_pool_large", lax.max, -np.inf, np.max, 5, 1),
    pooling("sum_pool", lax.add, 0.0, np.sum, 3, 1),
    pooling(
        "general_pool",
        lambda x, y: lax.max(abs(x), abs(y)),
        0.0,
        lambda x, axes: np.abs(x).max(axes),
        2,
        1,
    ),
]

"""Functions whose arguments have many conventions, compared with JAX on values and gradients."""

import numpy as np
import pytest

import functrace as ft
from functrace import lax, ops
from tests.support.arrays import normal

jax = pytest.importorskip("jax")


def agree(function, *arguments, gradient=True):
    """`function(lax, ops, *arguments)` and its pullback are the same in both libraries."""

    def run(system, lax, ops):
        apply = lambda *arguments: function(lax, ops, *arguments)
        if not gradient:
            return jax.tree.leaves(apply(*arguments))
        out, pullback = system.vjp(apply, *arguments)
        return [out, *pullback(normal(*out.shape, seed=1))]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(lambda: run(jax, jax.lax, jax.ops))()
    for ours, theirs in zip(run(ft, lax, ops), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=2e-5, atol=2e-5)


NHWC = ("NHWC", "HWIO", "NHWC")
CONVOLUTIONS = [
    ((2, 3, 9), (4, 3, 3), [2], "SAME", {}),
    ((2, 3, 8), (4, 3, 2), [1], "SAME_LOWER", {"rhs_dilation": [3]}),
    ((2, 3, 2), (4, 3, 5), [1], "VALID", {}),
    ((2, 7, 6, 4), (3, 2, 2, 6), [2, 1], [(2, -1), (-1, 3)], {"feature_group_count": 2}),
    ((2, 7, 6, 3), (3, 3, 1, 6), [2, 3], "SAME", {"feature_group_count": 3}),
    ((4, 5, 6, 3), (2, 3, 3, 4), [1, 2], "VALID", {"batch_group_count": 2}),
    ((1, 4, 5, 2), (3, 2, 2, 3), [2, 1], [(1, 2), (0, -1)], {"lhs_dilation": [3, 2]}),
    (
        (1, 4, 5, 4),
        (3, 2, 2, 6),
        [1, 1],
        [(6, 1), (-2, 0)],
        {"lhs_dilation": [2, 3], "rhs_dilation": [2, 1], "feature_group_count": 2},
    ),
    (
        (3, 5, 2, 4, 4),
        (2, 3, 3, 2, 2),
        [1, 2, 1],
        "SAME",
        {"dimension_numbers": ("CHNWD", "WIHOD", "DCWNH")},
    ),
]


@pytest.mark.parametrize(("x", "w", "strides", "padding", "options"), CONVOLUTIONS)
def test_conv_general_dilated(x, w, strides, padding, options):
    options = {"dimension_numbers": NHWC if len(x) == 4 else None, **options}
    convolve = lambda lax, _, x, w: lax.conv_general_dilated(x, w, strides, padding, **options)
    agree(convolve, normal(*x), normal(*w))


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(0, 1), (2, 1), (1, 0)]])
@pytest.mark.parametrize("flags", [False, True])
def test_conv_transpose(padding, flags):
    options = {"transpose_kernel": flags, "use_consistent_padding": flags}
    agree(
        lambda lax, _, x, w: lax.conv_transpose(x, w, (2, 4, 3), padding, (1, 1, 2), **options),
        normal(1, 3, 2, 3, 2),
        normal(3, 2, 3, 2, 2),
        gradient=False,
    )


def test_patches_and_local_convolution():
    layout = ("NHWC", "OIWH", "CNHW")
    agree(
        lambda lax, _, x: lax.conv_general_dilated_patches(
            x, (2, 3), (2, 1), "SAME", None, (1, 2), layout
        ),
        normal(2, 5, 4, 3),
    )
    agree(
        lambda lax, _, x, w: lax.conv_general_dilated_local(
            x, w, (1, 1), "VALID", (2, 3), None, None, NHWC
        ),
        normal(2, 5, 4, 3),
        normal(4, 2, 18, 5),
    )


@pytest.mark.parametrize(("op", "start"), [("max", -np.inf), ("min", np.inf), ("add", 0.0)])
@pytest.mark.parametrize(
    "window",
    [
        ((1, 2, 2), (1, 2, 2), "VALID"),
        ((1, 3, 3), (2, 2, 1), "SAME"),
        ((1, 5, 4), (1, 1, 1), "SAME"),
    ],
)
def test_pooling_with_ties(op, start, window):
    pool = lambda lax, _, x: lax.reduce_window(x, start, getattr(lax, op), *window)
    agree(pool, np.round(normal(3, 7, 6)))


def test_reduce_window_of_pairs_with_dilations():
    def best(lax, _, values, labels):
        pick = lambda a, b: tuple(lax.select(a[0] >= b[0], x, y) for x, y in zip(a, b))
        window = ((3, 2), (2, 1), [(1, 2), (0, -1)], (2, 1), (1, 2))
        return lax.reduce_window((values, labels), (-np.inf, -1), pick, *window)

    agree(best, normal(5, 6), np.arange(30).reshape(5, 6), gradient=False)


STARTS = np.array([[[0, 1], [3, 2], [-1, 0]], [[4, 9], [1, 3], [2, 0]]])
INDEXINGS = [
    (STARTS, ((0, 2), (0,), (0, 2)), (1, 3, 2)),
    (STARTS, ((1, 2, 4), (), (2, 1)), (2, 2, 3)),
    (STARTS[..., :1], ((2,), (2,), (2,), (1,), (1,)), (4, 1, 1)),
    (STARTS[0, 0], ((0,), (0, 2), (2, 0)), (1, 2, 1)),
]


@pytest.mark.parametrize(("starts", "numbers", "sizes"), INDEXINGS)
@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_gather_and_scatter(starts, numbers, sizes, mode):
    def read(lax, _, x):
        return lax.gather(x, starts, lax.GatherDimensionNumbers(*numbers), sizes, mode=mode)

    def write(lax, _, x, updates):
        arguments = (starts, updates, lax.ScatterDimensionNumbers(*numbers))
        # With clipping, JAX's own derivatives of these two are NaN.
        extremes = (lax.scatter_max, lax.scatter_min) if mode == "fill" else ()
        for scatter in (lax.scatter_add, *extremes, lax.scatter_sub):
            x = scatter(x * 0.75, *arguments, mode=mode)
        return x

    x = normal(5, 3, 4)
    agree(read, x)
    agree(write, x, normal(*read(lax, ops, x).shape, seed=2))


@pytest.mark.parametrize("options", [{}, {"mode": "clip"}, {"bucket_size": 2}])
def test_segments_with_labels_out_of_range(options):
    def every(_, ops, x):
        reductions = (ops.segment_sum, ops.segment_prod, ops.segment_min, ops.segment_max)
        return [reduce(x, np.array([0, 2, -1, 2, 7]), 4, **options) for reduce in reductions]

    agree(every, normal(5, 2), gradient=False)


def test_clamp_at_its_bounds():
    low, x, high = np.array(np.meshgrid(*[[0, 1, 2]] * 3), np.float32)
    agree(lambda lax, _, *operands: lax.clamp(*operands), low, x, high)


def test_rounding_and_bits():
    x = np.array([0.5, -0.5, 2.5, -3.5, 0.49999997, 8388609, 65520, 1e-5, -np.inf, np.nan], "f4")

    def every(lax, _, x):
        narrow = lax.bitcast_convert_type(x, np.int8)
        return [
            lax.round(x),
            lax.reduce_precision(x, 5, 10),
            lax.reduce_precision(x, 3, 1),
            narrow,
            lax.bitcast_convert_type(narrow, np.uint32),
            lax.shift_right_logical(narrow, lax.full_like(narrow, 3)),
            lax.top_k(lax.round(x), 4),
        ]

    agree(every, x, gradient=False)


def test_shapes_of_results():
    def shapes(lax):
        convolution = ((2, 9, 8, 3), (3, 2, 3, 5), (2, 3), "VALID", NHWC)
        return [
            lax.conv_general_shape_tuple(*convolution),
            lax.conv_transpose_shape_tuple(*convolution),
            lax.reduce_window_shape_tuple((9, 8), (3, 2), (2, 1), [(1, 0), (0, 2)]),
        ]

    assert shapes(lax) == shapes(jax.lax)

"""Promises of lax that a comparison of values cannot show."""

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
from functrace import lax, ops
from functrace.core.errors import TracedValueError
from functrace.primitives.matmul import matmul
from tests.support.arrays import normal


@pytest.fixture
def multiplications(monkeypatch):
    """Runs a function eagerly, and counts the scalar products that its matrix products form."""
    counts, impl = [], matmul.impl

    def counting(xp, a, b, **params):
        counts.append(a.size * b.shape[-1])
        return impl(xp, a, b, **params)

    def count(function, *arguments):
        counts.clear()
        with ft.disable_jit(), ft.debug_nans(True):  # which looks up `impl` for every operation
            function(*arguments)
        return sum(counts)

    monkeypatch.setattr(matmul, "impl", counting)
    return count


def test_masked_blocks_are_skipped_forwards_and_backwards(multiplications):
    a, diagonal = normal(256, 256), np.eye(8, dtype=bool)
    loss = lambda a, b: lax.block_masked_mm(a, b, 32, None, diagonal).sum()
    assert 0 < multiplications(loss, a, a) <= 256**3 / 6
    assert 0 < multiplications(ft.grad(loss, (0, 1)), a, a) <= 3 * 256**3 / 6


def test_gathered_and_segmented_products_do_only_their_share(multiplications):
    experts, tokens = normal(16, 64, 64), normal(512, 1, 64)
    count = multiplications(lax.gather_mm, tokens, experts, None, np.arange(512) % 16)
    assert 0 < count <= 2 * 512 * 64 * 64
    segments = np.arange(16)[:, None] * 256 + np.array([3, 250])
    count = multiplications(lax.segmented_mm, normal(64, 4096), normal(4096, 64), segments)
    assert 0 < count <= 2 * 4096 * 64 * 64


def test_a_strided_input_gradient_costs_no_more_than_the_convolution(multiplications):
    x, w = normal(1, 4, 17, 17), normal(4, 4, 3, 3)
    convolve = lambda x: lax.conv(x, w, (2, 2), "VALID")
    y, pullback = ft.vjp(convolve, x)
    assert multiplications(pullback, y) == multiplications(convolve, x) > 0


def test_nan_outside_a_segment_stays_outside():
    a = np.ones((1, 64), np.float32)
    a[0, [2, 61]] = np.nan
    assert lax.segmented_mm(a, a.T, np.array([3, 61])).item() == 58


@pytest.mark.parametrize(("order", "first_row"), [(12, "+-++"), (20, "+---"), (28, "+---")])
def test_hadamard_matrices_of_other_orders(order, first_row):
    matrix = lambda n: np.asarray(lax.hadamard_transform(np.eye(n), 1.0)).T
    small = matrix(order)
    np.testing.assert_array_equal(small @ small.T, order * np.eye(order))
    assert "".join("+" if entry == 1 else "-" for entry in small[0, :4]) == first_row
    np.testing.assert_array_equal(matrix(2 * order), np.kron(small, [[1, 1], [1, -1]]))
    pullback = ft.vjp(lambda x: lax.hadamard_transform(x, 1.0), np.eye(order))[1]
    np.testing.assert_array_equal(np.asarray(pullback(np.eye(order))[0]), small)


def test_preferred_element_type_accumulates_that_widely():
    small = np.full(300, 100, np.int8)
    assert lax.dot(small, small, preferred_element_type=np.int32).item() == 3_000_000
    ones = np.ones((1, 1, 257), ml_dtypes.bfloat16)
    assert lax.conv(ones, ones, (1,), "VALID", preferred_element_type=np.float32).item() == 257


def test_precision_reaches_the_product():
    def text(precision):
        return str(ft.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(normal(2, 2)))

    assert "tensorfloat32" in text(lax.Precision("high"))
    assert "tensorfloat32" not in text(lax.Precision.HIGHEST) + text(lax.Precision.DEFAULT)


def test_stop_gradient_takes_pytrees():
    def loss(x):
        frozen = lax.stop_gradient({"x": x, "count": 2, "name": "text", "none": None})
        return x * frozen["x"] * frozen["count"]

    assert ft.grad(loss)(3.0) == 6


def test_a_short_source_under_jit_leaves_nan():
    found = ft.jit(lax.masked_scatter)(np.zeros(3), np.array([True, False, True]), np.ones(1))
    np.testing.assert_array_equal(np.asarray(found), [1, 0, np.nan])


def test_the_number_of_segments_comes_from_concrete_labels():
    data, labels = np.arange(3.0), np.array([2, 0, 2])
    assert ops.segment_sum(data, labels).tolist() == [1, 0, 2]
    with pytest.raises(TracedValueError, match="num_segments"):
        ft.jit(ops.segment_sum)(data, labels)


def test_a_bucket_holds_some_rows():
    with pytest.raises(ValueError, match="bucket_size"):
        ops.segment_sum(np.arange(3.0), np.array([2, 0, 2]), bucket_size=0)


@pytest.mark.parametrize(
    "start, op, expected",
    [(-np.inf, lax.max, [-1, 2]), (np.inf, lax.min, [-3, 2]), (0.0, lax.add, [-4, 2])],
)
def test_integers_pool_from_a_python_float(start, op, expected):
    pooled = lax.reduce_window(np.array([-3, -1, 2], np.int8), start, op, [2], [2], "SAME")
    assert (pooled.dtype, pooled.tolist()) == (np.int8, expected)


def test_arguments_at_the_edge_of_their_domain():
    assert lax.select_n(np.int8(100), *range(200)) == 100
    assert np.isnan(lax.polygamma(np.array([1.5, -2]), 3.0)).all()
    assert lax.full_like(ft.ShapeDtypeStruct((2,), np.int8), 3).tolist() == [3, 3]
    with pytest.raises(ValueError, match="needs a dtype"):
        lax.convert_element_type(1.0, None)

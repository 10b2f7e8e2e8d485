"""Seeded inputs, finite differences, and comparison of results."""

import numpy as np

import functrace as ft


def normal(*shape, dtype=np.float32, seed=0):
    """Standard normal values, which depend only on the shape and the seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def normal_stream():
    """A function like `normal` that gives new values at each call."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def slopes(function, x, step=1e-5):
    """Central differences in float64, with the axes of `x` last."""
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    found = np.stack([(function(x + d) - function(x - d)) / (2 * step) for d in steps], -1)
    return found.reshape(found.shape[:-1] + x.shape)


def close(found, expected, tolerance=1e-5):
    """Two arrays agree, and hold no NaN."""
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


def trees_close(found, expected, tolerance=1e-5):
    """Two pytrees have the same structure and shapes, and their leaves are `close`."""
    assert ft.tree.structure(found) == ft.tree.structure(expected)
    for x, y in zip(ft.tree.leaves(found), ft.tree.leaves(expected)):
        assert np.shape(x) == np.shape(y)
        close(np.asarray(x), y, tolerance)

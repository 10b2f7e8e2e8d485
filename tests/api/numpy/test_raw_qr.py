"""The packed form of a QR factorization."""

import numpy as np
import pytest

import functrace.numpy as jnp


@pytest.mark.parametrize("shape", [(2, 4, 3), (3, 5), (4, 4), (7, 6), (3, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_raw_qr_agrees_with_lapack(shape, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    a = (real + 1j * imaginary if dtype is np.complex64 else real).astype(dtype)
    for found, expected in zip(jnp.linalg.qr(a, "raw"), np.linalg.qr(a, "raw"), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-5)

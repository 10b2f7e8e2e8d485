"""The rarer functions of `scipy.linalg`, against SciPy."""

import numpy as np
import pytest
import scipy.linalg

import functrace.numpy as jnp
from functrace import lax
from functrace.scipy import linalg

pytestmark = pytest.mark.usefixtures("double_precision")
A = np.random.default_rng(1).normal(size=(5, 5))


def test_fiedler_companion():
    for length in range(2, 8):
        a = A.ravel()[:length]
        np.testing.assert_allclose(linalg.fiedler_companion(a), scipy.linalg.fiedler_companion(a))


@pytest.mark.rotating(3)
def test_a_function_of_a_matrix_with_complex_eigenvalues():
    np.testing.assert_allclose(linalg.funm(A, jnp.exp), scipy.linalg.expm(A), atol=1e-10)
    t, z = map(np.asarray, linalg.rsf2csf(*scipy.linalg.schur(A)))
    np.testing.assert_allclose(z @ np.triu(t) @ z.conj().T, A, atol=1e-12)


def test_a_perturbed_singular_system_gives_its_null_vector():
    bands = np.array([0.0, 1]), np.array([1.0, 3]), np.array([3.0, 0])
    x = lax.linalg.tridiagonal_solve(*bands, np.array([[1.0], [4]]), perturb_singular=True)
    np.testing.assert_allclose(x[:, 0] / x[1, 0], [-3, 1])

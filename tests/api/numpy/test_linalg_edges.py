"""Linear algebra at repeated values, at singular matrices, at extreme scales and in long shapes."""

import numpy as np
import pytest
import scipy.linalg

import functrace as ft
import functrace.numpy as jnp
import functrace.scipy.linalg as sla
from functrace.test_util import check_grads
from tests.support.arrays import slopes

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 3)).astype(np.float32)
ROTATION = np.linalg.qr(RNG.normal(size=(3, 3)))[0]
PAIR = np.diag([2.0, 2, 7])


def eigenvectors(xp, a):
    return xp.linalg.eigh((a + a.T) / 2)[1]


def projection(vectors):
    return (vectors @ vectors.conj().T * W).sum().real


def dominant(xp, a):
    values, vectors = xp.linalg.eig(a)
    return projection(vectors[:, xp.argmax(abs(values))][:, None])


def procrustes(xp, a):
    u, _, vh = xp.linalg.svd(a)
    return (u @ vh * W).sum()


SMOOTH_AT_A_PAIR = {
    "simple eigenvector": lambda xp, a: projection(eigenvectors(xp, a)[:, 2:]),
    "the pair's plane": lambda xp, a: projection(eigenvectors(xp, a)[:, :2]),
    "simple singular vector": lambda xp, a: projection(xp.linalg.svd(a)[0][:, :1]),
    "general eigenvector": dominant,
    "procrustes": procrustes,
}


@pytest.mark.parametrize("name", SMOOTH_AT_A_PAIR)
def test_gradients_beside_a_repeated_pair(name):
    function = SMOOTH_AT_A_PAIR[name]
    stack = np.stack([PAIR, ROTATION @ PAIR @ ROTATION.T])  # the second ties only to rounding
    expected = [slopes(lambda a: function(np, a), a) for a in stack]
    gradients = ft.vmap(ft.grad(lambda a: function(jnp, a)))
    for form in gradients, ft.jit(gradients):
        np.testing.assert_allclose(form(stack), expected, atol=2e-5)


@pytest.mark.parametrize("derivative", [ft.grad, ft.jacfwd])
def test_a_derivative_that_a_tie_hides_is_not_made_up(derivative):
    def logarithm(a):
        values, vectors = jnp.linalg.eigh(a)
        return (vectors * jnp.log(values) @ vectors.T).sum()

    assert not np.isfinite(derivative(logarithm)(np.eye(3))).all()


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 4)])
def test_polar_form_and_nuclear_norm_where_all_singular_values_tie(shape):
    a = np.eye(*shape)[::-1] * (0.6 + 0.8j)
    with ft.enable_x64():
        check_grads(lambda a: (*sla.polar(a), jnp.linalg.norm(a, "nuc")), (jnp.asarray(a),), 2)
    np.testing.assert_allclose(sla.polar(a, "left")[1], scipy.linalg.polar(a, "left")[1], atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 5000), (5000, 2)])
def test_derivatives_never_square_the_long_side(shape):
    def everything(a):
        la, side = jnp.linalg, "right" if shape[0] > shape[1] else "left"
        factors = la.svd(a, full_matrices=False), la.qr(a), sla.lu(a, permute_l=True)
        return la.pinv(a), la.lstsq(a, a[:, 0]), la.norm(a, "nuc"), sla.polar(a, side), factors

    def largest(program):
        sizes = [x.type.size for equation in program.equations for x in equation.results]
        inner = [largest(body) for equation in program.equations for body in equation.bodies()]
        return max(sizes + inner, default=0)

    program = ft.make_jaxpr(lambda a: ft.jvp(everything, (a,), (a,)))(jnp.ones(shape))
    assert largest(program) <= 10_000


def test_pinv_derivative_of_a_tiny_matrix():
    a = W[:2] * np.float32(1e-25)
    found = ft.jvp(jnp.linalg.pinv, (a,), (a,))[1]
    np.testing.assert_allclose(found, -np.linalg.pinv(a.astype(float)), rtol=1e-4)

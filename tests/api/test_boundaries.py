"""Values and derivatives at the ends of a parameter's or a number format's range."""

import numpy as np
import pytest
import scipy.stats

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn, optim, random
from functrace.scipy import stats

BOTH = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
close = np.testing.assert_allclose
INF = np.inf

# Counts, the mass as a function of a count and the parameter, the edge, and two derivatives there.
MASSES = {
    "poisson": ([0, 1, 2, 3], stats.poisson.pmf, 0, [-1, 1, 0, 0], [1, -2, 1, 0]),
    "bernoulli": ([0, 1, 2], stats.bernoulli.pmf, 1, [-1, 1, 0], [0, 0, 0]),
    "geom": ([0, 1, 3], stats.geom.pmf, 0, [0, 1, 1], [0, 0, -4]),
    "binom": ([1, 500], lambda k, p: stats.binom.pmf(k, 1000, p), 0, [1000, 0], [-1998e3, 0]),
    "binom at 1": ([2, 3, 5], lambda k, p: stats.binom.pmf(k, 4, p), 1, [0, -4, 0], [12, -24, 0]),
    "nbinom": ([1, 2], lambda k, p: stats.nbinom.pmf(k, 3, p), 1, [-3, 0], [-18, 12]),
    "multinomial": (
        [1, 2],
        lambda k, p: stats.multinomial.pmf(jnp.stack([k, 3 - k]), 3, jnp.stack([p, 1 - p])),
        0,
        [3, 0],
        [-12, 6],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MASSES)
def test_a_vanishing_mass_has_slopes(name):
    counts, mass, edge, first, second = MASSES[name]
    both = ft.vmap(ft.value_and_grad(ft.grad(mass, 1), 1), (0, None))
    close(both(np.array(counts), float(edge)), [first, second], 1e-4, 1e-5)


def test_distributions_of_python_numbers_are_weak():
    found = stats.binom.pmf(1, 3, 0.5), stats.bernoulli.logpmf(1, 0.5), stats.cauchy.cdf(0.5)
    assert all(x.weak_type for x in found) and not stats.cauchy.cdf(np.float32(0.5)).weak_type


def test_a_selection_among_weak_rows_is_weak():
    chosen = jnp.select(jnp.eye(2, dtype=bool), jnp.broadcast_to(3.0, (2, 2)))
    assert chosen.weak_type and chosen.tolist() == [3, 3]


def test_a_density_is_flat_at_infinity():
    x = np.array([-INF, INF], np.float32)
    total = lambda p: stats.t.pdf(x, *p) + stats.norm.pdf(x, *p[1:]) + stats.pareto.pdf(x, *p)
    value, slopes = ft.value_and_grad(lambda p: total(p).sum())((3.0, 1.0, 2.0))
    close([value, *slopes], 0)


@BOTH
def test_infinite_terms_take_the_slope_of_logsumexp(wrap):
    x = np.array([[1, INF, -INF], [INF, 0, INF]], np.float32)
    value, slopes = wrap(ft.vmap(ft.value_and_grad(nn.logsumexp)))(x)
    close(value, INF)
    close(slopes, [[0, 1, 0], [0.5, 0, 0.5]], 1e-6)


def test_sem_at_any_scale():
    for x in np.float32([3, 4, 12]) * np.float32([[1e25], [1e-25]]):
        close(stats.sem(x), scipy.stats.sem(x.astype(float)), 1e-6)


@BOTH
def test_solves_with_rows_or_columns_of_any_size(wrap):
    solved = wrap(ft.grad(lambda b, a: jnp.linalg.solve(a, b)[0]))
    for a in [[2, 2e20], [1, 1]], [[1e30, 2e30], [3e-30, 1e-30]], [[1e25, 1e-25], [0, 1e-25]]:
        a = np.float32(a)
        (p, q), (r, s) = a.astype(float)
        inverse = np.array([[s, -q], [-r, p]]) / (p * s - q * r)
        close(wrap(jnp.linalg.inv)(a), inverse, 1e-5)
        if r:  # in the last, a product of the transposed substitution underflows
            close(solved(a[:, 0], a), inverse[0], 1e-5)


@BOTH
def test_a_norm_that_overflows_has_a_direction(wrap):
    x = np.float32([[2.4e38, -3.2e38], [3, 4]])
    close(wrap(ft.vmap(ft.grad(jnp.linalg.norm)))(x), [[0.6, -0.8], [0.6, 0.8]], 1e-6)


@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_a_zero_singular_value_ties_with_the_null_space(turn):
    a, w = turn(np.float32([[2, 0], [0, 0], [0, 0]])), turn(np.float32([[1, 2], [3, 4], [5, 6]]))

    def rebuilt(a, rank):
        u, s, vh = jnp.linalg.svd(a, full_matrices=False)
        return ((u * s)[:, :rank] @ vh[:rank] * w).sum()

    close(ft.grad(rebuilt)(a, 1), turn([[1, 2], [3, 0], [5, 0]]), 1e-5, 1e-6)
    assert not np.isfinite(ft.grad(rebuilt)(a, 2)).all()


def test_no_derivative_of_det_is_falsely_zero():
    along = lambda t: jnp.linalg.det(t * jnp.eye(4))
    third = ft.grad(ft.grad(ft.grad(along)))
    value, fourth = ft.jvp(third, (0.0,), (1.0,))
    assert value == 0 and not np.isfinite(fourth)


@BOTH
def test_complex_functions_at_the_ends_of_the_range(wrap):
    cases = [
        (jnp.sign, lambda z: z / abs(z), [3e38 + 3e38j, -3e38j]),
        (jnp.reciprocal, np.reciprocal, [3e38 + 3e38j, 2.4e-39 + 2.4e-39j, 1e-40]),
        (lambda z: z / z.conj(), lambda z: z / z.conj(), [3e38 + 2e38j, 1e-40j]),
        (jnp.square, np.square, [1e20 + 1e20j, 3e38 - 3e38j, 1e20 + 2e20j, 1.9e19 + 8e18j]),
        (jnp.sinc, np.sinc, [29j, 0.25 - 29j, 30j, 200j, 0.3 + 2j]),
    ]
    for function, oracle, points in cases:
        z = np.complex64(points)
        with np.errstate(over="ignore"):
            expected = oracle(z.astype(complex)).astype(np.complex64)
        close(np.array(wrap(function)(jnp.asarray(z))).view("f"), expected.view("f"), 2e-5)
    close(wrap(jnp.sinc)(np.float32(3e38)), 0, atol=1e-38)


@BOTH
def test_an_integer_floor_divided_by_zero_is_zero(wrap):
    x = np.int32([5, -5, 0, -7])
    assert wrap(jnp.floor_divide)(x, np.int32([0, 0, 0, 2])).tolist() == [0, 0, 0, -4]


@BOTH
def test_randint_is_even_over_a_wide_span(wrap):
    draw = wrap(lambda n: random.randint(random.key(0), (200_000,), 0, n))
    for span in 10**9, 1_700_000_000:
        close(np.histogram(draw(span), 10, (0, span))[0], 20_000, 0.03)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 1.0), (jnp.float16, 2.0**-8)])
def test_moments_of_16_bits_do_not_stall(dtype, size):
    optimizer, g = optim.scale_by_adam(), jnp.full(2, size, dtype)
    state = optim.ScaleByAdamState(jnp.int32(0), 0 * g, 0 * g)
    steps = lax.scan(lambda state, _: optimizer.update(g, state)[::-1], state, length=4000)[1]
    close(np.asarray(steps[-1], float), 1, 0.05)

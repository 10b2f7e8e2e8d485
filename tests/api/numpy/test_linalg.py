"""Linear algebra beyond the operation table: failure, singularity, small forms and solvers."""

import numpy as np
import pytest
import scipy.linalg

import functrace as ft
import functrace.numpy as jnp
import functrace.scipy.linalg as sla
from functrace import lax
from functrace.primitives import linalg, phases
from functrace.scipy.sparse.linalg import bicgstab, cg, gmres
from functrace.test_util import check_grads

pytestmark = pytest.mark.usefixtures("double_precision")


def draw(*shape, kind=float, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind is complex else 0)


def definite(*shape, kind=float):
    x = draw(*shape, kind=kind)
    return x @ x.conj().swapaxes(-1, -2) + shape[-1] * np.eye(shape[-1])


def assert_close(found, expected, tolerance=1e-10):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance)


def assert_small_form_agrees(primitive, *operands, **params):
    operands = list(map(jnp.asarray, operands))
    results = (ft.tree.leaves(f(*operands, **params)) for f in (primitive.decompose, primitive))
    for found, expected in zip(*results, strict=True):
        assert found.type.matches(expected.type)
        assert_close(found, expected)


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("shape", [(1, 1), (2, 4, 4), (7, 7), (3, 5, 2), (2, 5), (8, 6), (6, 8)])
def test_small_forms_agree_with_lapack(shape, kind):
    a = draw(*shape, kind=kind)
    for matrix in (a, a * (np.arange(shape[-1]) != 0), np.triu(a), a * 0):
        assert_small_form_agrees(linalg.lu, matrix)
        for full in (False, True):
            assert_small_form_agrees(linalg.qr, matrix, full=full)
    square = definite(*shape[:-1], shape[-2], kind=kind)
    for matrix in (square, np.tril(square), square - 2 * np.abs(square).max() * np.eye(shape[-2])):
        assert_small_form_agrees(linalg.cholesky, matrix)
    for lower, transposed, unit in np.ndindex(2, 2, 2):
        form = {"lower": bool(lower), "transposed": bool(transposed), "unit_diagonal": bool(unit)}
        assert_small_form_agrees(linalg.triangular_solve, square, a, **form)


def test_small_forms_stay_short_and_leave_large_matrices_alone():
    for size in (4, 32):
        solve = lambda a: linalg.lu.decompose(a)
        assert str(ft.make_jaxpr(solve)(draw(size, size))).count("\n") < 250
    assert linalg.lu.decompose(jnp.eye(33)) is None
    assert linalg.cholesky.decompose(jnp.eye(33)) is None


@pytest.mark.parametrize("compile", [lambda f: f, ft.jit])
@pytest.mark.parametrize("size", [3, 40])
def test_failure_spoils_only_its_own_matrix(size, compile):
    good = definite(size, size)
    factors = np.asarray(compile(jnp.linalg.cholesky)(np.stack([good, -good])))
    assert_close(factors, [np.linalg.cholesky(good), np.tril(good * np.nan)])
    inverses = np.asarray(compile(jnp.linalg.inv)(np.stack([good, good * 0])))
    assert_close(inverses[0], np.linalg.inv(good))
    assert not np.isfinite(inverses[1]).any()
    for name in ("eigvalsh", "svdvals", "eigvals"):
        values = np.asarray(compile(getattr(jnp.linalg, name))(np.stack([good, good * np.inf])))
        assert_close(np.sort(values[0].real), np.linalg.eigvalsh(good))
        assert np.isnan(values[1]).all()


def cofactors(a):
    minor = lambda i, j: np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))
    return np.array([[(-1) ** (i + j) * minor(i, j) for j in range(len(a))] for i in range(len(a))])


@pytest.mark.parametrize("size", [3, 4, 7])
def test_gradient_of_det_at_singular_matrices(size):
    a, index = draw(size, size), np.arange(size)
    for matrix in (
        a * (index != 0),
        a * (index[:, None] != 1),
        a[:, np.maximum(index, 1)],
        a * (index > 1),
        np.eye(size, k=1),
        a * 0,
    ):
        assert_close(ft.grad(jnp.linalg.det)(matrix), cofactors(matrix))
    assert [float(x) for x in jnp.linalg.slogdet(a * (index != 0))] == [0, -np.inf]


def test_derivatives_at_repeated_singular_values():
    for function in (jnp.linalg.det, jnp.linalg.inv, sla.expm):
        check_grads(function, [jnp.eye(4)], 2)
    check_grads(jnp.linalg.pinv, [jnp.eye(4, 3)], 2)
    assert_close(ft.grad(lambda a: jnp.linalg.eigh(a)[0].sum())(jnp.eye(3)), np.eye(3))


def test_norm_has_the_gradients_of_jax_at_kinks():
    slope = ft.grad(jnp.linalg.norm)
    for order, expected in {None: np.nan, 1: 1, 3: np.nan, np.inf: 1 / 6}.items():
        assert_close(slope(np.zeros(3), order), np.full(3, expected))
    assert_close(slope(np.array([2.0, -2, 0]), np.inf), [0.5, -0.5, 0])


def test_full_svd_refuses_a_derivative():
    with pytest.raises(NotImplementedError, match="full_matrices=False"):
        ft.grad(lambda a: jnp.linalg.svd(a)[0].sum())(draw(3, 2))


def test_left_eigenvectors_and_schur_forms():
    a = draw(4, 4)
    values, left, _ = map(np.asarray, lax.linalg.eig(a))
    assert_close(left.conj().T @ a, values[:, None] * left.conj().T)
    for output in ("real", "complex"):
        t, z = map(np.asarray, sla.schur(a, output))
        assert_close(z @ np.triu(t, -1 if output == "real" else 0) @ z.conj().T, a)


def test_options_select_triangles_and_subsets():
    a = draw(4, 4)
    for triangle in "LU":
        found = jnp.linalg.eigvalsh(a, triangle, symmetrize_input=False)
        assert_close(found, np.linalg.eigvalsh(a, triangle))
    assert_close(
        lax.linalg.eigh(a + a.T, subset_by_index=(1, 3))[1], np.linalg.eigvalsh(a + a.T)[1:3]
    )
    assert_close(jnp.linalg.slogdet(a, method="qr"), np.linalg.slogdet(a))
    assert_close(sla.expm(np.triu(a), upper_triangular=True), scipy.linalg.expm(np.triu(a)))
    assert np.isnan(sla.expm(100 * a, max_squarings=2)).all()
    assert jnp.linalg.lstsq(a, a[0], numpy_resid=True)[1].shape == (0,)
    assert_close(jnp.linalg.lstsq(a[:, :2], a[0])[1], np.linalg.lstsq(a[:, :2], a[0])[1])


@pytest.mark.parametrize(
    "name", ["dft", "hadamard", "helmert", "hilbert", "invhilbert", "pascal", "invpascal"]
)
def test_named_matrices(name):
    assert_close(getattr(sla, name)(4), getattr(scipy.linalg, name)(4))


def untraceable(function, result):
    """A solver that no derivative can see through."""
    return lambda *xs: ft.pure_callback(function, result, *xs, vmap_method="sequential")


def test_custom_linear_solve_never_differentiates_its_solver():
    def solve(a, b):
        run = untraceable(np.linalg.solve, b)
        x, aux = lax.custom_linear_solve(
            lambda x: {"x": a @ x["x"]},
            {"x": b},
            lambda _, b: ({"x": run(a, b["x"])}, 7),
            lambda vecmat, b: ({"x": run(ft.jacfwd(vecmat)(b)["x"]["x"], b["x"])}, 7),
            has_aux=True,
        )
        return x["x"] * aux

    a, b = jnp.asarray(draw(3, 3) + 3 * np.eye(3)), jnp.asarray(draw(3))
    check_grads(solve, [a, b], 2)
    assert_close(
        ft.jit(ft.vmap(solve, (0, None)))(jnp.stack([a, 7 * a]), b)[1], np.linalg.solve(a, b)
    )
    assert_close(ft.jacrev(solve, 1)(a, b), 7 * np.linalg.inv(a))


def test_custom_linear_solve_names_its_faults():
    halve = lambda b: lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, b: b / 2)
    assert_close(ft.jvp(halve, (1.0,), (3.0,))[1], 1.5)
    with pytest.raises(TypeError, match="transpose_solve"):
        ft.grad(halve)(1.0)
    with pytest.raises(TypeError, match="`solve` must return"):
        lax.custom_linear_solve(lambda x: x, jnp.ones(2), lambda _, b: b[0])


def test_custom_root_counts_closed_over_values_once():
    def cube_root(a):
        solve = lambda f, guess: (jnp.cbrt(a), 1)
        return lax.custom_root(lambda x: x**3 - a, 1.0, solve, lambda g, y: y / g(1.0), True)[0]

    a = np.array([2.0, 8.0])
    assert_close(ft.vmap(ft.grad(cube_root))(a), a ** (-2 / 3) / 3)
    assert_close(
        ft.jit(ft.hessian(lambda a: ft.vmap(cube_root)(a).sum()))(a),
        np.diag(-2 / 9 * a ** (-5 / 3)),
    )


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_iterative_solvers(solver, kind):
    a, b = definite(6, 6, kind=kind), draw(6, kind=kind)
    a = a if solver is cg else a + draw(6, 6, seed=1)
    options = {"restart": 4} if solver is gmres else {}

    def solve(a, b):
        return solver(a, b, b, tol=1e-12, M=lambda x: x / 9, **options)[0]

    gradient = lambda f: ft.jit(ft.value_and_grad(lambda a, b: f(a, b)[0].real, (0, 1)))(a, b)
    ft.tree.map(assert_close, gradient(solve), gradient(jnp.linalg.solve))


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_iterative_solvers_on_pytrees_that_converge_at_once(solver):
    double = lambda x: ft.tree.map(lambda leaf: 2 * leaf, x)
    solve = lambda s: solver(double, {"a": s, "b": s * jnp.ones((2, 2))})[0]
    found = ft.vmap(solve)(jnp.array([0.0, 4.0]))
    assert_close(found["a"], [0, 2])
    assert_close(found["b"], [np.zeros((2, 2)), np.full((2, 2), 2)])


def test_an_iterative_solve_that_fails_is_nan_unless_it_was_cut_short():
    shift, b = np.roll(np.eye(4), 1, 0), np.eye(4)[0]  # one breaks down, and the other stalls
    assert np.isnan(bicgstab(shift, b)[0]).all()
    x, status = gmres(shift, b, restart=2)
    assert np.isnan(x).all() and status == -1
    assert not gmres(shift, b, restart=2, maxiter=3)[0].any()


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_info_tells_whether_the_tolerance_was_met(solver):
    a, b = definite(6, 6), draw(6)
    options = {"tol": 1e-10} | ({"restart": 1} if solver is gmres else {})
    info = ft.jit(ft.vmap(lambda steps: solver(a, b, maxiter=steps, **options)[1]))
    assert info(np.array([0, 2, 500])).tolist() == [1, 2, 0]
    assert solver(a, b, b, maxiter=2, **options)[1] == 2


@pytest.mark.parametrize(("dtype", "rate"), [("float32", 1e9), ("float64", 1e30)])
def test_expm_of_a_stiff_matrix(dtype, rate):
    decay = lambda k: sla.expm(jnp.array([[-k, 0], [k, -1]], dtype))[1, 0]
    k = np.array([3, 1e6, rate])
    exact = k * (np.exp(-1) - np.exp(-k)) / (k - 1)
    tolerance = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(ft.jit(ft.vmap(decay))(k), exact, tolerance)
    slow = lambda s: sla.expm(jnp.array([[-rate, 0], [rate, -s]], dtype))[1, 0]
    np.testing.assert_allclose(ft.jit(ft.grad(slow))(1.0), -np.exp(-1), tolerance)


def test_expm_gives_no_number_where_the_type_leaves_no_digit():
    chain = np.float32([[-0.3, 0.3], [0.7, -0.7]])
    np.testing.assert_allclose(sla.expm(100 * chain), [[0.7, 0.3]] * 2, 1e-4)
    assert np.isnan(sla.expm(1e8 * chain)).all()
    assert not sla.expm(1e8 * (chain - np.eye(2, dtype=np.float32))).any()


def test_expm_ends_on_what_is_not_finite():
    assert np.isnan(sla.expm(np.array([np.inf, np.nan]).reshape(2, 1, 1))).all()


def test_solve_sylvester_at_any_scale():
    a, b, c = (draw(3, 3, seed=seed) for seed in range(3))
    for scale in 1e-30, 1e30:
        found = sla.solve_sylvester(scale * a, scale * b, scale * c)
        assert_close(found, scipy.linalg.solve_sylvester(a, b, c))
        assert np.isnan(sla.solve_sylvester(scale * a, -scale * a.T, c)).all()
    assert np.isnan(sla.solve_sylvester(a, b, c, tol=100)).all()


def test_one_step_of_cg_is_steepest_descent():
    a, b = definite(5, 5), draw(5)
    assert_close(cg(a, b, maxiter=1)[0], b * (b @ b) / (b @ a @ b))


def test_a_first_guess_does_not_enter_the_derivative():
    a, b = definite(3, 3), draw(3)
    guess = np.linalg.solve(a, b)
    gradient = ft.grad(lambda b: 1e-30 * cg(a, b, guess, tol=1e-12, maxiter=4)[0].sum())(b)
    assert_close(1e30 * gradient, np.linalg.solve(a, np.ones(3)))


def test_what_scipy_forms_refuse():
    with pytest.raises(TypeError, match="`b` is real"):
        cg(definite(3, 3, kind=complex), draw(3))
    with pytest.raises(ValueError, match="`restart`"):
        gmres(definite(3, 3), draw(3), restart=0)
    with pytest.raises(ValueError, match="among 3 eigenvalues"):
        sla.eigh(definite(3, 3), eigvals=(1, 3))


def test_a_stack_of_systems_shares_a_matrix_of_sides():
    a, b = draw(3, 3, 3), draw(3, 3, seed=1)
    assert_close(sla.solve(a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_iterative_solvers_take_sides_of_any_size_and_pass_nan_on(solver):
    a, b = definite(3, 3), draw(3)
    sizes = np.array([1e-200, 1e200, 0, np.nan, np.inf, 1])[:, None]
    matrices = np.stack([a] * 5 + [a * np.nan])
    found = ft.vmap(lambda a, b: solver(a, b, tol=1e-12)[0])(matrices, sizes * b)
    np.testing.assert_allclose(found[:3], sizes[:3] * np.linalg.solve(a, b), 1e-9)
    assert np.isnan(found[3:]).all()


@pytest.mark.parametrize("shape", [(4, 3), (2, 3)])
def test_lstsq_is_differentiable_at_repeated_singular_values(shape):
    solution = lambda a, b: jnp.linalg.lstsq(a, b)[0]
    check_grads(solution, [jnp.eye(*shape, dtype=complex), draw(shape[0], kind=complex)], 2)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("kind", [float, complex])
def test_only_the_named_triangle_is_read(kind, lower):
    a, b = draw(3, 3, kind=kind), draw(3, 3, kind=kind, seed=1) + 9 * np.eye(3)
    a[np.triu_indices(3, 1) if lower else np.tril_indices(3, -1)] = np.nan
    options = {"lower": lower, "check_finite": False}
    for assume_a in "sym", "her":
        expected = scipy.linalg.solve(a, b, assume_a=assume_a, **options)
        np.testing.assert_allclose(sla.solve(a, b, assume_a=assume_a, **options), expected)
    for pair in (a,), (a, b):
        expected = scipy.linalg.eigh(*pair, **options)
        for found, wanted in zip(sla.eigh(*pair, **options), expected):
            np.testing.assert_allclose(abs(found), abs(wanted))


@pytest.mark.parametrize("lower", [False, True])
def test_gradients_are_with_respect_to_both_triangles(lower):
    a, b = draw(3, 3) + draw(3, 3).T, draw(3, seed=1)
    found = ft.grad(lambda a: sla.solve(a, b, lower, assume_a="sym").sum())(a)
    np.testing.assert_allclose(found, -np.outer(*np.linalg.solve(a, np.c_[np.ones(3), b]).T))
    least = np.linalg.eigh(a)[1][:, 0]
    found = ft.grad(lambda a: sla.eigh(a, lower=lower)[0][0])(a)
    np.testing.assert_allclose(found, np.outer(least, least))


@pytest.mark.parametrize(
    ("left", "right"),
    [((1,), (5,)), ((3, 1), (3, 5)), ((1, 3), (2, 5, 1)), ((1,), (0,)), ((2,), ())],
)
def test_a_solve_factors_each_matrix_once(left, right):
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((*left, 4, 4)) + 5 * np.eye(4)).astype(np.float32)
    b = rng.standard_normal((*right, 4, 2), np.float32)
    np.testing.assert_allclose(jnp.linalg.solve(a, b), np.linalg.solve(a, b), atol=1e-5)
    lines = ft.jit(jnp.linalg.solve).lower(a, b).as_text().splitlines()
    (factors,) = (line.split("]")[0].split("[")[1] for line in lines if "= lu(" in line)
    assert np.prod(list(map(int, factors.split(",")))) == a.size


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 4)])
def test_settled_vectors_forget_the_solvers_phases(shape):
    rng, size = np.random.default_rng(0), min(shape)
    a = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    (u, s, vh), turns = np.linalg.svd(a, full_matrices=False), np.exp(1j * np.arange(1, size + 1))
    _, one_u, one_vh = phases.settled_svd([s, u, vh])
    _, other_u, other_vh = phases.settled_svd([s, u * turns, vh / turns[:, None]])
    _, full_u, full_vh = phases.settled_svd([s, *np.linalg.svd(a)[::2]])
    np.testing.assert_allclose(one_u * s @ one_vh, a)
    np.testing.assert_allclose([other_u, full_u[:, :size]], [one_u] * 2)
    np.testing.assert_allclose([other_vh, full_vh[:size]], [one_vh] * 2)

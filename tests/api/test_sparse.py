"""Sparse arrays, against the same operations on dense NumPy arrays and against SciPy."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.experimental import sparse
from functrace.experimental.sparse import BCOO, BCSR
from tests.support.arrays import close, normal, slopes

SHAPE = (3, 4, 5)
LAYOUTS = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1)]


def untidy(shape=SHAPE, n_batch=0, n_dense=0, seed=0):
    """A BCOO array with duplicates, negative indices and nonzero padding; and its dense equal."""
    rng, stop = np.random.default_rng(seed), len(shape) - n_dense
    entries, lengths = (*shape[:n_batch], 24 // 4**n_batch + 1), np.array(shape[n_batch:stop], int)
    data = rng.integers(-4, 5, entries + shape[stop:]).astype(np.float32)
    indices, dense = rng.integers(-1, lengths + 1, (*entries, len(lengths))), np.zeros(shape, "f")
    for entry in np.ndindex(entries):
        if all(indices[entry] < lengths):
            dense[(*entry[:-1], *indices[entry])] += data[entry]
    return BCOO((data, indices), shape=shape), dense


def same(found, expected):
    assert found.shape == np.shape(expected)
    close(sparse.todense(found), expected)


FACTORS = normal(4, 1)
SPARSE_RESULTS = {
    "sum": lambda x, y: x + 2 * y - x.T.T,
    "product": lambda x, y: x * y[:1],
    "scaling": lambda x, y: FACTORS * x / (FACTORS**2 + 1),
    "not linear": lambda x, y: abs(x) ** 3 + jnp.maximum(jnp.sin(x), y),
    "selection": lambda x, y: jnp.where(x > 0, y, 0),
    "rounding": lambda x, y: (x / 4).astype(int),
    "transpose": lambda x, y: x.transpose(1, 2, 0),
    "reshape": lambda x, y: x.reshape(3, 1, 10, 2).reshape(-1, 6),
    "reduction": lambda x, y: x.sum(0) + jnp.mean(y, (0, 2), keepdims=True)[0],
    "slices": lambda x, y: x[1:, ::-2, 3],
    "rows": lambda x, y: x[jnp.array([2, 0, 2]), :, jnp.array([1, -1, 4])],
    "joins": lambda x, y: jnp.concatenate([jnp.stack([x, y]), y[None]]),
    "split": lambda x, y: jnp.concatenate(jnp.split(x, [2], 2)[::-1], 2),
    "contraction": lambda x, y: jnp.einsum("bij,bkj->bik", x, y),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SPARSE_RESULTS)
def test_sparsify_keeps_results_sparse(name, layout):
    (x, a), (y, b), function = untidy(SHAPE, *layout), untidy(seed=1), SPARSE_RESULTS[name]
    found = sparse.sparsify(function)(x, y)
    assert isinstance(found, BCOO)
    same(found, function(jnp.asarray(a), jnp.asarray(b)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_changes_no_value(layout):
    x, dense = untidy(SHAPE, *layout)
    tidy = x.sum_duplicates()
    same(tidy.with_data(tidy.data**2), dense**2)
    for other in x.sort_indices(), sparse.bcoo_extract(x, dense), pickle.loads(pickle.dumps(x)):
        same(other, dense)
    for n_batch, n_dense in LAYOUTS:
        counts = {"n_batch": n_batch, "n_dense": n_dense}
        for y in x.update_layout(**counts, on_inefficient=None), BCOO.fromdense(dense, **counts):
            assert (y.n_batch, y.n_dense) == (n_batch, n_dense)
            same(y, dense)
    same(sparse.bcoo_dynamic_slice(x, (1, -3, 9), (2, 2, 2)), dense[1:, 1:3, 3:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_with_dense_arrays(layout):
    (x, dense), other = untidy(SHAPE, *layout), normal(5, 2, 3)
    with ft.disable_jit():
        for axes, formula in [
            ((([2], [0]), ([0], [2])), "ijk,kli->ijl"),
            ((([0], [2]), ([2], [0])), "ijk,kli->kjl"),
            ((([0, 2], [2, 0]), ([], [])), "ijk,kli->jl"),
        ]:
            expected = np.einsum(formula, dense, other)
            close(sparse.bcoo_dot_general(x, other, dimension_numbers=axes), expected)
        close(normal(2, 4) @ x, normal(2, 4) @ dense)
    a, b, axes = normal(3, 4, 7), normal(3, 7, 5), (([2], [1]), ([0], [0]))
    sampled = sparse.bcoo_dot_general_sampled(a, b, x.indices, dimension_numbers=axes)
    close(sampled, sparse.bcoo_extract(x, a @ b, assume_unique=True).data)


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_a_scipy_matrix_compiles_maps_and_differentiates(kind):
    given = scipy.sparse.random_array((9, 6), density=0.2, rng=0, format="csr")
    x, vectors = kind.from_scipy_sparse(given), normal(3, 6, dtype=np.float64)
    close(ft.jit(ft.vmap(lambda x, v: x @ v, (None, 0)))(x, vectors), (given @ vectors.T).T)
    same(x.T @ x, (given.T @ given).toarray())
    loss = lambda x, v: ((x @ v) ** 2).sum()
    by_matrix, by_vector = sparse.grad(loss, (0, 1))(x, vectors[0])
    assert type(by_matrix) is kind
    close(by_vector, slopes(lambda v: loss(given, v), vectors[0]))
    dense = given.toarray()
    same(by_matrix, slopes(lambda x: loss(x, vectors[0]), dense) * (dense != 0))


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_parts_may_be_numpy_arrays(kind):
    dense = untidy((4, 5))[1]
    x = ft.device_get(kind.fromdense(dense))
    assert isinstance(x.data, np.ndarray)
    same(x, dense)
    same((-x).T @ x.sum_duplicates(), -dense.T @ dense)


def test_compressed_rows_are_scipys():
    x, dense = untidy((6, 5))
    expected = scipy.sparse.csr_array(dense)
    same(BCSR.from_bcoo(x), dense)
    found = BCSR.fromdense(dense)
    for name in "data", "indices", "indptr":
        close(getattr(found, name), getattr(expected, name))
    close(sparse.bcsr_extract(found.indices, found.indptr, 2 * dense), 2 * expected.data)


def test_traced_indices_get_room_for_every_product():
    (x, a), (y, b) = untidy((4, 5)), untidy((5, 3), seed=1)
    product, rows = ft.jit(lambda x, y, i: (x @ y, x[i]))(x, y, jnp.array([3, 0]))
    same(product, a @ b)
    same(rows, a[[3, 0]])


def test_vmap_and_scan_add_and_remove_batch_axes():
    x, dense = untidy(n_batch=1)
    stack = sparse.sparsify(jnp.stack)([x.sum(0), -x.sum(0)])
    close(ft.vmap(lambda x: x.sum())(stack), [dense.sum(), -dense.sum()])
    same(ft.vmap(lambda x: x.T)(x), dense.swapaxes(1, 2))
    same(ft.vmap(lambda x: BCSR.fromdense(x, nse=9))(dense), dense)
    same(lax.scan(lambda total, x: (total + x.sum(), 2 * x), 0.0, x)[1], 2 * dense)
    with pytest.raises(ValueError, match="Only the batch axes"):
        ft.vmap(lambda x: x.sum(), 1)(x)


def test_control_flow_inside_sparsify():
    def function(x):
        x = lax.cond(x.sum() > 99, lambda: x, lambda: -x)
        x = lax.while_loop(lambda x: abs(x).sum() < 99, lambda x: 2 * x, x)
        return jnp.exp(sparse.todense(lax.fori_loop(0, 2, lambda i, x: x / 8, x)))

    x, dense = untidy((4, 5))
    close(sparse.sparsify(function)(x), function(dense))


def test_a_jacobian_has_the_positions_of_its_argument():
    dense = untidy((4, 5))[1]
    expected = np.eye(4)[:, :, None] * (dense != 0)
    for jacobian in sparse.jacfwd, sparse.jacrev:
        same(jacobian(lambda x: x.sum(1).todense())(BCOO.fromdense(dense)), expected)


def test_a_huge_array_is_never_dense():
    n = 10**6
    x = BCOO((np.array([2.0, 3.0]), np.array([[5, n - 1], [n - 1, 7]])), shape=(n, n))
    square = (x @ x + x * x).reshape(-1).sum_duplicates()
    assert square.indices[:, 0].tolist() == [5 * n + 7, 6 * n - 1, n * n - n + 7]
    assert square.data.tolist() == [6, 4, 9]


def test_what_would_be_dense_or_wrong_raises():
    x, dense = untidy()
    for function in jnp.exp, jnp.max, jnp.cumsum, lambda x: x + 1, lambda x: 1 / x:
        with pytest.raises(NotImplementedError, match="todense"):
            sparse.sparsify(function)(x)
    with pytest.raises(TypeError, match="implicitly"):
        np.asarray(x)
    with pytest.raises(ft.errors.ConcretizationTypeError, match="nse="):
        ft.jit(BCOO.fromdense)(dense)
    with pytest.raises(sparse.SparseEfficiencyError):
        x.update_layout(n_batch=1)
    doubled = ft.custom_jvp(lambda x: 2 * x)
    doubled.defjvp(lambda primals, tangents: (2 * primals[0], tangents[0]))
    same(sparse.sparsify(doubled)(x), 2 * dense)
    with pytest.raises(NotImplementedError, match="derivative rule"):
        sparse.grad(lambda x: sparse.sparsify(doubled)(x).sum())(x)


@pytest.mark.parametrize("options", [{}, {"n_batch": 1}, {"sparse_format": "bcsr"}])
def test_creation(options):
    same(sparse.empty((3, 4), nse=2, **options), np.zeros((3, 4)))
    for k in -5, -1, 2:
        same(sparse.eye(3, 4, k, **options), np.eye(3, 4, k))


def test_random_entries_are_distinct():
    x = sparse.random_bcoo(ft.random.key(0), SHAPE, nse=0.5, n_batch=1)
    assert np.count_nonzero(x.todense(), (1, 2)).tolist() == [10] * 3


def test_solvers():
    dense = np.diag(np.arange(1.0, 21)) + np.eye(20, k=1)
    x, b = BCSR.fromdense(dense), normal(20)
    solve = lambda data: sparse.linalg.spsolve(data, x.indices, x.indptr, b)
    close(solve(x.data), np.linalg.solve(dense, b))
    expected = slopes(lambda x: np.linalg.solve(x, b).sum(), dense)[dense != 0]
    close(ft.grad(lambda data: solve(data).sum())(x.data), expected)
    values, vectors, _ = sparse.linalg.lobpcg_standard(x + x.T, normal(20, 2))
    close(values, np.linalg.eigvalsh(dense + dense.T)[:-3:-1], 1e-4)
    close((dense + dense.T) @ vectors / values, vectors, 1e-3)

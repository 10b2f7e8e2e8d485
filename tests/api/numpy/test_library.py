"""What the table cannot say of einsum, sets, vectorize and their kin: shapes that depend on values,
options, and conventions that follow JAX and not NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import functrace as ft
import functrace.numpy as jnp
from functrace.numpy import _signals

rng = np.random.default_rng(0)
INTEGERS = rng.integers(0, 3, (6, 2, 2))
SPARSE = np.pad(rng.integers(0, 2, (3, 4)), ((1, 2), (2, 1)))
WITH_NAN = np.array([2, np.nan, 0, np.nan, 2, -0.0], np.float32)
A, B = rng.integers(0, 40, 30), rng.integers(0, 40, (4, 5))

EAGER_CALLS = [
    lambda xp: xp.nonzero(SPARSE),
    lambda xp: xp.where(SPARSE),
    lambda xp: xp.flatnonzero(WITH_NAN),
    lambda xp: (xp.argwhere(SPARSE), xp.argwhere(1), xp.argwhere(0)),
    lambda xp: xp.unique(INTEGERS, True, True, True),
    lambda xp: xp.unique(INTEGERS[..., 0], True, True, True, axis=0),
    lambda xp: xp.unique(INTEGERS, True, False, True, axis=1),
    lambda xp: xp.unique(WITH_NAN, True, True, True),
    lambda xp: xp.unique(np.zeros(0), True, True, True),
    lambda xp: xp.unique(np.array([1j, 1, 1j, 0])),
    lambda xp: tuple(xp.unique_all(WITH_NAN)),
    lambda xp: (xp.unique_counts(A).counts, xp.unique_inverse(B).inverse_indices),
    lambda xp: xp.sort(xp.unique_values(A)),
    lambda xp: xp.intersect1d(A, B, return_indices=True),
    lambda xp: (xp.union1d(A, B), xp.setdiff1d(A, B), xp.setxor1d(A, B)),
    lambda xp: xp.setdiff1d(np.array([5, 3, 1]), np.array([3]), assume_unique=True),
    lambda xp: xp.isin(WITH_NAN, np.tile(WITH_NAN, 4), invert=True),
    lambda xp: (xp.bincount(A), xp.bincount(A, minlength=50), xp.bincount(A[:0])),
    lambda xp: xp.searchsorted(A, B, sorter=np.argsort(A)),
    lambda xp: (xp.delete(A, A % 2 == 0), xp.delete(A, np.array([4, 4, -1])), xp.delete(A, [])),
    lambda xp: [xp.trim_zeros(SPARSE[2], trim) for trim in ("f", "b", "fb")],
    lambda xp: xp.trim_zeros(np.zeros(3), "b"),
    lambda xp: (xp.tril_indices(4, -1, 3), xp.triu_indices(3, 1), xp.diag_indices(2, 3)),
    lambda xp: (
        xp.tril_indices_from(B),
        xp.triu_indices_from(B, 2),
        xp.diag_indices_from(B[:, :4]),
    ),
    lambda xp: xp.mask_indices(4, xp.triu, 1),
    lambda xp: xp.ix_(A % 2 == 0, A[:2]),
    lambda xp: [getattr(xp, name)(n) for name in ("bartlett", "hanning") for n in (0, 1, 6)],
    lambda xp: [getattr(xp, name)(7) for name in ("hamming", "blackman")],
    lambda xp: xp.histogram_bin_edges(A, 4),
    lambda xp: xp.pad(B, np.array([[1, 0], [2, 3]]), constant_values=np.array(4)),
    lambda xp: xp.sort_complex(xp.roots(np.array([0.0, 1, -6, 11, -6, 0]))),
    lambda xp: xp.poly(np.array([[2.0, 1], [1, 3]])).real,
    lambda xp: xp.polyfit(A / 40, np.cos(A / 40), 2, full=True)[0],
    lambda xp: xp.polydiv(np.array([1.0, 2, 5]), np.array([1.0, 2]))[0],
    lambda xp: xp.percentile(np.arange(101), np.arange(50, 57), method="lower"),
    lambda xp: xp.nanvar(WITH_NAN, ddof=1, where=np.arange(6) > 0),
    lambda xp: xp.nanmax(WITH_NAN[1:2], initial=3.0),
    lambda xp: xp.kaiser(9, 100.0),
    lambda xp: xp.apply_over_axes(xp.sum, B, [0, 0]),
]


@pytest.mark.parametrize("call", EAGER_CALLS)
def test_eager_results_match_numpy(call):
    found, expected = (ft.tree.leaves(call(xp)) for xp in (jnp, np))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == np.shape(theirs)
        assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("function", [jnp.nonzero, jnp.unique, jnp.bincount])
def test_a_shape_that_depends_on_traced_values_names_the_remedy(function):
    with pytest.raises(TypeError, match=r"without `(size|length)=`"):
        ft.jit(function)(A)


def test_shapes_may_depend_on_values_under_eager_grad():
    x = np.array([3.0, 1.0, 3.0, 0.0], np.float32)
    assert_array_equal(ft.grad(lambda x: (jnp.unique(x) ** 2).sum())(x), [6, 2, 0, 0])
    assert_array_equal(ft.grad(lambda x: x[jnp.nonzero(x)].sum())(x), [1, 1, 1, 0])


def test_spare_places_are_filled_as_in_jax():
    x, y = np.array([5, 1, 2, 3]), np.array([3, 5, 9])
    found = jnp.intersect1d(x, y, return_indices=True, size=4)
    assert_array_equal(found, [[3, 5, 3, 3], [3, 0, 4, 4], [0, 1, 3, 3]])
    assert_array_equal(jnp.setdiff1d(x, y, size=3), [1, 2, 0])
    assert_array_equal(jnp.nonzero(np.eye(2), size=3, fill_value=(7, 8)), [[0, 1, 7], [0, 1, 8]])
    rows = jnp.unique(np.ones((2, 2), int), axis=0, size=2, fill_value=np.array([7, 8]))
    assert_array_equal(rows, [[1, 1], [7, 8]])


def test_out_of_range_arguments_are_clipped_as_in_jax():
    assert_array_equal(jnp.unravel_index(np.array([-1, -7, 9]), (2, 3)), [[1, 0, 1], [2, 0, 2]])
    assert_array_equal(jnp.quantile(np.arange(4.0), np.array([-1, 1.5])), [0, 3])
    assert_array_equal(jnp.insert(np.array([1, 2]), 5, 7), [1, 2, 7])


def test_nanargmax_tells_infinity_from_nan():
    x = np.array([[np.nan, -np.inf], [np.nan, np.nan]])
    assert_array_equal(jnp.nanargmax(x, 1), [1, -1])


def test_delete_takes_traced_indices_that_are_unique():
    delete = ft.jit(lambda x, i: jnp.delete(x, i, assume_unique_indices=True))
    assert_array_equal(delete(A, np.array([7, -2])), np.delete(A, [7, -2]))


def test_pad_takes_traced_values_a_dictionary_and_a_function():
    assert ft.grad(lambda v: jnp.pad(np.ones(2), (2, 1), constant_values=(v, 0.0)).sum())(1.0) == 2
    assert jnp.pad(B, {-1: (1, 2)}).shape == (4, 8)
    marked = jnp.pad(np.ones(2), 1, lambda row, widths, axis, kw: row.at[0].set(kw["v"]), v=5)
    assert_array_equal(marked, [5, 1, 1, 0])
    with pytest.raises(ValueError, match="does not take"):
        jnp.pad(B, 1, "edge", constant_values=1)


@pytest.mark.parametrize("optimize", [True, False, "greedy", [(0, 1), (0, 1)]])
def test_einsum_gives_one_result_in_every_order(optimize):
    found = jnp.einsum("ij,kj,kl->il", B, B, B, optimize=optimize)
    assert_array_equal(found, B @ B.T @ B)


def test_random_einsums_match_numpy():
    draw = np.random.default_rng(1)
    for _ in range(200):
        lengths = dict(zip("abcde", draw.integers(1, 4, 5)))
        terms = ["".join(draw.choice(list(lengths), draw.integers(4))) for _ in range(4)]
        terms = terms[: draw.integers(1, 5)]
        used = draw.permutation(sorted(set("".join(terms))))
        subscripts = ",".join(terms) + "->" + "".join(used[: draw.integers(4)])
        operands = []
        for term in terms:
            own = {label: 1 if draw.random() < 0.15 else n for label, n in lengths.items()}
            operands.append(draw.integers(-3, 4, [own[label] for label in term], np.int32))
        found = np.asarray(jnp.einsum(subscripts, *operands))
        assert_array_equal(found, np.einsum(subscripts, *operands), subscripts, strict=True)


def test_einsum_multiplies_the_cheapest_pair_first():
    operands = np.ones((50, 50)), np.ones((50, 50)), np.ones(50)
    assert jnp.einsum_path("ij,jk,k", *operands)[0] == [(1, 2), (0, 1)]
    program = ft.make_jaxpr(lambda *xs: jnp.einsum("ij,jk,k", *xs))(*operands)
    products = [e.results[0].type.size for e in program.equations if e.primitive.name == "matmul"]
    assert products == [50, 50]


def test_products_accumulate_in_the_preferred_type():
    x = np.full(3, 100, np.int8)
    for found in (
        jnp.einsum("i,i", x, x, preferred_element_type=np.int32),
        jnp.tensordot(x, x, 1, preferred_element_type=np.int32),
        jnp.vecdot(x, x, preferred_element_type=np.int32),
        jnp.correlate(x, x, preferred_element_type=np.int32)[0],
    ):
        assert found.dtype == np.int32 and found == 30000


def test_cross_of_plane_vectors():
    assert jnp.cross(np.array([1, 2]), np.array([3, 4])) == -2
    assert_array_equal(jnp.cross(np.array([1, 2]), np.array([3, 4, 5])), [10, -5, -2])


def test_convolve_applies_a_long_kernel_in_parts(monkeypatch):
    monkeypatch.setattr(_signals, "_MAX_UNFOLDED", 150)
    assert_array_equal(jnp.convolve(A, B.ravel()), np.convolve(A, B.ravel()))


def test_roots_under_jit_marks_leading_zeros_with_nan():
    found = ft.jit(lambda p: jnp.roots(p, strip_zeros=False))(np.array([0.0, 1, -1, 0]))
    assert_allclose(found, [1, 0, np.nan])


def test_interp_extrapolates():
    found = jnp.interp(np.array([-1, 3]), np.array([0, 1]), np.array([0, 2]), "extrapolate")
    assert_array_equal(found, [-2, 2])


def test_piecewise_keeps_an_unused_piece_out_of_the_gradient():
    total = lambda x: jnp.piecewise(x, [x > 0], [jnp.sqrt, lambda v: -v]).sum()
    assert_array_equal(ft.grad(total)(np.array([-1.0, 0.0, 4.0])), [-1, -1, 0.25])


def test_i0_is_smooth_at_zero():
    assert ft.grad(jnp.i0)(0.0) == 0
    assert ft.grad(ft.grad(jnp.i0))(0.0) == 0.5


def test_vectorize_passes_on_excluded_arguments_and_none():
    def scale(x, unit, nothing, *, power):
        assert x.shape == () and nothing is None
        return {"k": 1000}[unit] * x**power

    found = jnp.vectorize(scale, excluded={1, "power"})(B, "k", None, power=2)
    assert_array_equal(found, 1000 * B**2)


@pytest.mark.parametrize(
    "signature, error, message",
    [
        ("(n),(n)->()", ValueError, "argument 1 of core shape"),
        ("(n),(m)->(m)", ValueError, "a result of core shape"),
        ("(n),(k,l,m)->()", ValueError, "argument 1 of core shape"),
        ("(n)->(n)", TypeError, "takes 1 arrays, not 2"),
        ("(n),(m)->(n),(m)", TypeError, "tuple of 2 results"),
        ("n,m->n", ValueError, "malformed"),
    ],
)
def test_vectorize_checks_its_signature(signature, error, message):
    with pytest.raises(error, match=message):
        jnp.vectorize(lambda x, y: x, signature=signature)(A, B)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.bool_])
def test_saved_arrays_load_again(tmp_path, dtype):
    x = jnp.asarray(B, dtype)
    jnp.save(tmp_path / "x.npy", x)
    loaded = jnp.load(tmp_path / "x.npy")
    assert isinstance(loaded, ft.Array) and loaded.dtype == dtype and jnp.array_equal(loaded, x)


def test_archives_hold_arrays_by_name(tmp_path):
    jnp.savez(tmp_path / "both.npz", a=jnp.asarray(A), b=jnp.asarray(B))
    with jnp.load(tmp_path / "both.npz") as archive:
        assert_array_equal(archive["b"], B)


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.complex64, np.bool_])
def test_byteswap(dtype):
    x = B.astype(dtype)
    assert np.asarray(jnp.asarray(x).byteswap()).tobytes() == x.byteswap().tobytes()


def test_print_options_apply():
    third = jnp.ones(1) / 3
    with jnp.printoptions(precision=2):
        assert str(third) == jnp.array_str(third) == "[0.33]"
    assert jnp.array_repr(third, precision=1) == "array([0.3], dtype=float32)"


HASHES = np.array([4_000_000_001, 7], np.uint32)


@pytest.mark.parametrize(
    "call, expected",
    [
        (lambda: jnp.geomspace(1, 256, 9, dtype=int), 2 ** np.arange(9)),
        (lambda: jnp.mean(np.full(2, 2**24 + 1), dtype=int), np.array(2**24 + 1)),
        (lambda: jnp.unravel_index(HASHES, (2, 5))[1], np.uint32([4, 2])),
        (lambda: jnp.ravel_multi_index([HASHES], [5], "wrap"), np.array([1, 2])),
        (lambda: jnp.unwrap(A, period=4), np.unwrap(A, period=4)),
        (lambda: jnp.unwrap(A, period=7), np.unwrap(A, period=7)),
        (lambda: jnp.quantile(jnp.full(4, 0.1), jnp.linspace(0, 1)), np.full(50, 0.1, np.float32)),
        (lambda: jnp.linspace(jnp.array(0), 49, 50, dtype=int), np.arange(50)),
        (lambda: jnp.linspace(jnp.array(0.1), 0.1), np.full(50, 0.1)),
        (lambda: jnp.linspace(jnp.array(-3e38), 3e38, 3), np.array([-3e38, 0, 3e38])),
        (lambda: jnp.histogram(np.arange(82), 82, (0, 82))[0], np.ones(82)),
        (lambda: jnp.interp(np.arange(2), np.arange(2), np.array([1e8, 1])), np.array([1e8, 1])),
        (lambda: jnp.clip(np.uint8([1, 200]), -1, 300), np.uint8([1, 200])),
        (lambda: jnp.isclose(2**24 + 1, 2**24, 0, 0), np.array(False)),
        (lambda: jnp.insert(np.arange(2), HASHES[:1], 9), np.array([0, 1, 9])),
        (lambda: jnp.pad(HASHES[:1], 1, "mean"), HASHES[[0, 0, 0]]),
        (lambda: jnp.pad(HASHES[:1], 1, "median"), HASHES[[0, 0, 0]]),
        (lambda: jnp.pad(HASHES[:1], 1, "linear_ramp", end_values=HASHES[0]), HASHES[[0, 0, 0]]),
        (lambda: jnp.logical_and.reduce(np.array([1, 2]), dtype=int), np.array(1)),
        (lambda: jnp.logical_xor.accumulate(np.array([1, 2]), dtype=int), np.array([1, 0])),
        (lambda: jnp.round(WITH_NAN, 400), WITH_NAN),
        (lambda: jnp.round(WITH_NAN, -50), WITH_NAN * 0),
        (lambda: jnp.full(2, 3).at[jnp.array([0, 0])].apply(func=jnp.square), np.array([81, 3])),
    ],
)
def test_results_that_must_be_exact(call, expected):
    assert_array_equal(
        call(), expected.astype(ft.dtypes.canonicalize_dtype(expected.dtype)), strict=True
    )


@pytest.mark.parametrize("call", [lambda: jnp.eye(3, k=1.5), lambda: jnp.histogram(A, 2.5)])
def test_a_fraction_is_not_taken_for_a_count(call):
    with pytest.raises(TypeError, match="must be an integer"):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: xp.linalg.norm(x),
        lambda xp, x: xp.average(x, weights=x),
        lambda xp, x: xp.corrcoef(x, x[::-1]),
        lambda xp, x: xp.logaddexp.reduce(xp.tile(0 * x, 30_000)),
        lambda xp, x: xp.i0(x[2:] + 12),
    ],
)
def test_a_result_that_fits_float16_does_not_overflow_on_the_way(call):
    x = np.array([300.0, 900, 1])
    found = call(jnp, jnp.asarray(x, np.float16))
    assert found.dtype == np.float16
    assert_allclose(found, call(np, x), 1e-3)


@pytest.mark.parametrize(
    "call, pattern",
    [
        (lambda: jnp.quantile(A, 50), "between 0 and 1"),
        (lambda: jnp.histogram(A, range=(3, 0)), "must be finite and ascend"),
        (lambda: jnp.shape([[1], [1, 2]]), "differ in shape"),
        (lambda: ft.lax.argmax(np.arange(300), 0, np.int8), "cannot index 300"),
    ],
)
def test_arguments_with_no_right_answer_are_refused(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


@pytest.mark.parametrize(
    "dtype, other", [("uint8", 257), ("uint8", -1), ("int8", 255), ("uint32", np.int32(-1))]
)
def test_searches_compare_integers_by_value(dtype, other):
    x = np.sort(np.array([-1, 0, 1]).astype(dtype))
    for name in "isin", "searchsorted", "intersect1d", "setdiff1d":
        assert_array_equal(getattr(jnp, name)(x, other), getattr(np, name)(x, other))
    assert not ft.jit(jnp.isin)(other, x) and jnp.intersect1d(x, 1).dtype == dtype
    assert jnp.digitize(other, x) == np.digitize(other, x)


def test_float16_serves_up_to_its_limits():
    y = np.full(3, 60000, np.float16)
    for dx in 0.25, 1e-8:
        area = jnp.trapezoid(y, dx=dx)
        assert area.dtype == np.float16 and area == np.float16(120000 * dx)
    assert_array_equal(np.flatnonzero(ft.nn.one_hot(np.float16(4096), 5000)), [4096])
    base, exponent = np.float16([-1, -1, -1.001]), np.int32([2049, 70001, 4099])
    assert_array_equal(ft.lax.pow(base, exponent), np.float16(base.astype(float) ** exponent))

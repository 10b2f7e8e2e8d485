"""The quick paths that repeated calls take, jitted or eager, must not change what they return."""

import concurrent.futures
import copy
import pickle
import warnings

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core import replay
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.kernels.allocator import Pool
from functrace.primitives.pointwise import threefry, threefry_rounds
from tests.support.processes import run_python

REPEATS = range(4)  # enough for any call to reach its quickest path
DATA = np.float32([1, -2, 3])


@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_a_jitted_function_tells_every_form_of_call_apart():
    function = ft.jit(lambda a, b=10, *, c=100: ft.tree.map(lambda x: x - 2 * b + 3 * c, a))
    x = jnp.asarray(DATA)
    for _ in REPEATS:
        np.testing.assert_array_equal(function(x, 1), DATA + 298)
        np.testing.assert_array_equal(function(x, c=1), DATA - 17)
        np.testing.assert_array_equal(function(c=1, b=2, a=DATA), DATA - 1)
        np.testing.assert_array_equal(function(b=1, c=2, a=DATA[::-1]), DATA[::-1] + 4)
        assert [type(function(kind([x]))) for kind in (list, tuple)] == [list, tuple]
        assert [function(a).dtype for a in (1, 1.0, np.int8(1))] == ["int32", "float32", "int8"]
        assert [type(*function({key: x})) for key in (1, 1.0, True)] == [int, float, bool]
        with pytest.raises(TypeError, match="argument b is a str"):
            function(x, "one")
        with pytest.raises(OverflowError, match="does not fit"):
            function(x, 2**40)


def test_static_arguments_that_compare_equal_stay_apart():
    function = ft.jit(lambda x, by: 1 / (x * by), static_argnums=-1)
    for _ in REPEATS:
        assert [function(1, by).item() for by in (0.0, -0.0)] == [np.inf, -np.inf]
        with pytest.raises(ValueError, match="no hash"):
            function(1, [])


def test_donating_a_scalar_spares_the_equal_ones():
    step = ft.jit(lambda count: count + 1, donate_argnums=0)
    assert [step(7).item() for _ in REPEATS] == [8] * len(REPEATS)
    assert (jnp.int32(1) + 7).item() == 8


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: x.flatten(), lambda x: ft.device_put(x, may_alias=False)],
)
def test_a_copy_outlives_the_donation_of_its_source(duplicate):
    step = ft.jit(lambda x: x + 1, donate_argnums=0)
    for _ in REPEATS:
        x = step(jnp.zeros(3))
        kept = duplicate(x)
        assert step(x).tolist() == [2, 2, 2] and x.is_deleted()
        assert kept.tolist() == ft.jit(duplicate)(kept).tolist() == [1, 1, 1]


def test_threads_get_their_own_results():
    function = ft.jit(lambda x: (x + 1, x * 2))

    def work(start):
        values = [jnp.full(5, start + step) for step in range(200)]
        results = [(*function(x), jnp.mean(x)) for x in values]
        return [[y.ravel()[0].item() for y in row] for row in results]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for start, rows in zip(range(0, 4000, 1000), threads.map(work, range(0, 4000, 1000))):
            assert rows == [[n + 1, 2 * n, n] for n in range(start, start + 200)]


def test_a_pool_keeps_no_more_than_its_limit_allows():
    allocated = []
    pool = Pool(lambda size: (allocated.append(size), None), limit=8 << 20)
    for size in np.random.default_rng(0).integers(1 << 15, 1 << 20, 200).tolist():
        leases = [pool.bin(size).lease() for _ in range(5)]
        del leases
        assert pool.idle_bytes <= 10 << 20
    pool.bin(1 << 20).lease()
    allocated.clear()
    for _ in range(100):
        pool.bin(1 << 20).lease()
    assert not allocated


def test_a_repeated_eager_call_binds_no_primitive(monkeypatch):
    x, key = jnp.asarray(DATA), ft.random.key(0)
    calls = lambda: (x.std(), ft.nn.softmax(x), x @ x, ft.random.normal(key, (2,)))
    first = calls()
    calls()
    monkeypatch.delattr(Primitive, "apply")
    for found, expected in zip(calls(), first):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_replay_follows_values_arguments_and_settings():
    for step in REPEATS:
        x = jnp.asarray(DATA + step)
        assert jnp.max(x).item() == 3 + step
        assert jnp.nonzero(x)[0].tolist() == np.nonzero(DATA + step)[0].tolist()
        assert jnp.repeat(x, jnp.asarray(step)).shape == (3 * step,)
        assert [jnp.copysign(x, zero)[0].item() for zero in (0.0, -0.0)] == [1 + step, -1 - step]
        assert [jnp.where(x > 0, one, 0).dtype for one in (1, 1.0)] == ["int32", "float32"]
        with ft.enable_x64(True):
            assert jnp.argmax(x).dtype == "int64"
        assert jnp.argmax(x).dtype == "int32"
        with ft.debug_nans(True), pytest.raises(FloatingPointError):
            jnp.log(x - 10)


def test_a_replay_does_not_share_the_callers_memory():
    for _ in REPEATS:
        source = DATA.copy()
        result = jnp.flip(source)
        source[:] = 0
        np.testing.assert_array_equal(result, DATA[::-1])


def test_a_deleted_array_still_has_a_shape_but_no_values():
    for _ in REPEATS:
        x = jnp.asarray(DATA)
        assert jnp.sum(x).item() == 2
        x.delete()
        assert jnp.shape(x) == (3,)
        with pytest.raises(RuntimeError, match="deleted"):
            jnp.sum(x)


def test_a_function_that_warns_does_so_once_at_every_call():
    @replay.replayed
    def doubled(x):
        warnings.warn(located("Doubling."), stacklevel=1)
        return x * 2

    for _ in REPEATS:
        with pytest.warns(UserWarning) as caught:
            doubled(jnp.asarray(DATA))
        assert len(caught) == 1


def test_a_function_that_hands_its_array_to_numpy_repeats():
    for step in REPEATS:
        x = jnp.asarray(DATA + step)
        assert jnp.fromiter(x, "float32").tolist() == (DATA + step).tolist()
        assert jnp.frombuffer(DATA + step, "float32").tolist() == (DATA + step).tolist()


def test_a_fault_while_recording_is_not_hidden():
    first = replay.replayed(lambda x: x + x.buffer[0])
    first(jnp.asarray(DATA))
    with pytest.raises(AttributeError, match="buffer"):
        first(jnp.asarray(DATA))


def test_overflow_is_as_quiet_in_a_repeated_call():
    x = jnp.full(2, 100, jnp.float16)
    with np.errstate(all="raise"):
        for _ in REPEATS:
            assert jnp.exp(x).tolist() == (x * x * x).tolist() == [np.inf] * 2


def test_public_functions_keep_their_identity():
    for function in jnp.sum, jnp.linalg.norm, ft.nn.relu, ft.random.normal, ft.lax.add:
        assert pickle.loads(pickle.dumps(function)) is function
    assert jnp.amax is jnp.max


def test_an_eager_gradient_follows_closures_literals_and_branches():
    def loss(x, power):
        y = (x * weights).sum()
        return (y**power if y > 0 else scale * y), y

    for step in range(12):
        weights, scale = jnp.asarray(DATA * (step - 5.5)), float(step % 2)
        total = 2 * (step - 5.5)
        gradient, aux = ft.grad(loss, has_aux=True)(jnp.ones(3), 2)
        assert aux.item() == total
        np.testing.assert_allclose(gradient, (2 * total if total > 0 else scale) * weights)


def test_an_eager_gradient_runs_a_custom_rule_each_time():
    identity = ft.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    for slope in REPEATS:
        assert ft.grad(lambda x: identity(x) * x)(1.0).item() == slope + 1


@pytest.mark.parametrize("shapes", [((), ()), ((), (5,)), ((2, 3), ()), ((7,), (7,)), ((), (0,))])
def test_hashing_few_counters_gives_the_bits_of_the_plain_rounds(shapes):
    draw = np.random.default_rng(0).integers
    words = [
        draw(0, 2**32, (2, *shape), np.uint32) | draw(2) * np.uint32(2**32 - 2) for shape in shapes
    ]
    words = [pair.astype(np.uint32) for pair in words]
    joined = lambda pair: np.asarray(pair[0], np.uint64) << np.uint64(32) | pair[1]
    with np.errstate(over="ignore"):
        expected = joined(threefry_rounds(*words))
    found = threefry(*(jnp.asarray(joined(pair), jnp.uint64) for pair in words))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_bfloat16_arrives_after_functrace_has_run_without_it():
    script = """
import sys, numpy, functrace as ft
double = ft.jit(lambda x: x * 2)
double(ft.random.normal(ft.random.key(0), (3,))).block_until_ready()
print(ft.default_backend() == "cpu" and "ml_dtypes" in sys.modules)
import ml_dtypes
print(repr(double(numpy.ones(1, ml_dtypes.bfloat16)).sum()))
"""
    result = run_python("-c", script)
    assert result.stdout == "False\nArray(2, dtype=bfloat16)\n", result.stderr


@pytest.mark.parametrize("code", ["ft.load(sys.argv[1])['x'].dtype", "ft.numpy.dtype('bfloat16')"])
def test_bfloat16_can_arrive_by_name_alone(code, tmp_path):
    ft.save(path := tmp_path / "half.safetensors", {"x": jnp.ones(2, jnp.bfloat16)})
    result = run_python("-c", f"import sys, functrace as ft; print({code})", path)
    assert result.stdout == "bfloat16\n", result.stderr

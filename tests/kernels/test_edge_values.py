"""Compiled code at the edges of its types, against Python's own numbers or NumPy."""

import dataclasses
import itertools
import math
import operator
import typing

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.fuzz.checks import fenced

EDGES = np.array([math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 47, 3e38, 1e-45], np.float32)

# Each is what some rule of algebra would be tempted to rewrite.
TEMPTATIONS = [
    *("x + 0.0", "0.0 + x", "x + -0.0", "x - 0.0", "x - -0.0", "0.0 - x", "-0.0 - x", "--x"),
    *("x * 0.0", "x * 1", "x * -1", "x / 1", "x / 0.0", "x / -0.0", "0 / x", "1 / (1 / x)"),
    *(
        "x - x",
        "x / x",
        "x + -x",
        "-(x - 1)",
        "x * 2 / 2",
        "x / 47",
        "x / 2.0**-127",
        "x / 2.0**127",
    ),
    *("x + 1 - 1", "x * 3 * 0.25", "x ** 0", "x ** 1", "xp.sqrt(x) ** 2", "xp.sqrt(x * x)"),
    *("x == x", "x != x", "x <= x", "~(x < 1)", "abs(-x)", "xp.where(x > 0, x, x)"),
    *("xp.maximum(x, -math.inf)", "xp.minimum(x, math.inf)", "xp.maximum(x, math.nan)"),
    *("x.astype('float16').astype('float32')", "xp.pad(x * xp.zeros_like(x), 1)[1:-1]"),
    *("xp.pad(-xp.zeros_like(x), 1)[:-2]", "xp.pad(x[:5], (0, 5)) + xp.pad(x[5:], (5, 0))"),
]


def test_no_simplification_changes_a_bit(cpu_code):
    evaluate = lambda xp, x: [eval(text, {"xp": xp, "x": x, "math": math}) for text in TEMPTATIONS]
    with np.errstate(all="ignore"):
        expected = evaluate(np, EDGES)
    found = ft.jit(lambda x: evaluate(jnp, x))(EDGES)
    for text, x, y in zip(TEMPTATIONS, found, expected):
        assert repr(np.asarray(x).tolist()) == repr(y.tolist()), text


def test_a_constant_nan_of_any_payload_wins_a_maximum():
    nan = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    assert np.isnan(ft.jit(lambda x: [jnp.maximum(x, nan), jnp.minimum(nan, x)])(EDGES)).all()


def test_a_product_with_zeros_keeps_nan():
    x = np.ones((40, 40), np.float32)
    x[3, 5] = math.inf
    result = np.asarray(ft.jit(lambda x: x @ jnp.zeros((40, 40)))(x))
    assert np.isnan(result[3]).all() and not np.delete(result, 3, 0).any()


def _truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def _integer_meanings(bits):
    """What each function gives, in Python's integers, before it wraps."""
    inside = lambda count: 0 <= count < bits
    return {
        **{f: f for f in (operator.add, operator.sub, operator.mul, operator.lt, operator.xor)},
        lax.div: lambda x, y: _truncated(x, y) if y else -1,
        lax.rem: lambda x, y: x - y * _truncated(x, y) if y else x,
        lambda x, y: x // (y | (y == 0)): lambda x, y: x // (y or 1),
        lambda x, y: x % (y | (y == 0)): lambda x, y: x % (y or 1),
        operator.lshift: lambda x, y: x << y if inside(y) else 0,
        operator.rshift: lambda x, y: x >> (y if inside(y) else bits),
        lambda x, y: abs(x): lambda x, y: abs(x),
        lambda x, y: -x: lambda x, y: -x,
        lambda x, y: jnp.sign(x): lambda x, y: (x > 0) - (x < 0),
        lambda x, y: x // 7 + x % 4: lambda x, y: x // 7 + x % 4,
        lambda x, y: x + 1 > x: lambda x, y: x + 1 not in (2**bits, 2 ** (bits - 1)),
    }


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_at_their_limits(dtype):
    info = np.iinfo(dtype)
    edges = {info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 7, info.bits, info.bits - 1}
    pairs = list(itertools.product(edges | {max(info.min, -1), max(info.min, -7)}, repeat=2))
    meanings = _integer_meanings(info.bits)
    everything = lambda x, y: [function(x, y) for function in meanings]
    operands = [jnp.array(np.array(column, dtype), dtype) for column in zip(*pairs)]
    wrapped = lambda number: (number - info.min) % 2**info.bits + info.min
    expected = [[wrapped(meaning(*pair)) for pair in pairs] for meaning in meanings.values()]
    for run in everything, ft.jit(everything):
        assert [x.tolist() for x in run(*operands)] == expected


def test_floats_saturate_as_integers(cpu_code):
    numbers = [math.nan, math.inf, -math.inf, -0.9, 127.9, -129, 256, 2**31, -(2**31), 2**63, 2**64]
    types = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 32, 64)]
    convert = lambda x: [x.astype(info.dtype) for info in types]
    expected = [[int(min(max(x, t.min), t.max)) if x == x else 0 for x in numbers] for t in types]
    for run in convert, ft.jit(convert):
        assert [x.tolist() for x in run(jnp.array(np.array(numbers, np.float32)))] == expected


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_no_index_reaches_outside_its_array(dtype):
    info, length = np.iinfo(dtype), 300
    edges = [info.min, info.max, info.max // 2 + 1, -length - 1, -length, -1, 0, length, 2**32 + 5]
    numbers = list(dict.fromkeys(n for n in edges if info.min <= n <= info.max))
    places = [n + length if n < 0 else n for n in numbers]
    x = np.arange(1.0, length + 1, dtype=np.float32)
    clamped = np.array([min(max(n, 0), length - 1) for n in places])
    inside = np.array([0 <= n < length for n in places])

    def function(x, i):
        window = ft.vmap(lambda n: lax.dynamic_slice(x, [n], [9])[0])(i)
        return x[i], x.at[i].get(mode="fill", fill_value=0), x.at[i].add(1), window

    expected = x[clamped], x[clamped] * inside, x + np.bincount(clamped, inside, length)
    expected += (x[np.minimum(clamped, length - 9)],)
    indices = jnp.array(np.array(numbers, dtype), dtype)
    with ft.config.override("check_memory", True):
        guarded = ft.jit(function)(x, indices)
    for found in function(jnp.array(x), indices), guarded:
        for result, wanted in zip(found, expected):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("step", [2, 3, 4, -1])
def test_the_tail_of_a_strided_read_stays_inside_its_array(step):
    with ft.config.override("device", "cpu"):
        x = np.arange(32 * 24, dtype=np.float32).reshape(32, 24)
        sums = lambda x: (x[:, ::step] * x[:, step - 1 :: step][:, :1] * x[:, ::-1][:, ::step]).max(
            1
        )
        for at_end in True, False:
            np.testing.assert_array_equal(ft.jit(sums)(fenced(jnp.array(x), at_end)), sums(x))


@pytest.mark.parametrize(("length", "channels"), [(65, 2), (73, 2), (76, 3), (65, 4)])
def test_the_tail_of_a_padded_and_strided_read_stays_inside_its_array(length, channels):
    x = np.arange(65 * length * channels, dtype=np.float32).reshape(65, length, channels) % 7
    spread = lambda xp, x: (xp.pad(x, [(0, 0), (1, 0), (0, 0)])[..., None] * xp.arange(2)) ** 2
    with ft.config.override("device", "cpu"):
        found = ft.jit(lambda x: spread(jnp, x))(fenced(jnp.array(x), at_end=True))
    np.testing.assert_array_equal(found, spread(np, x))


def test_float64_rounds_to_float16_once(cpu_code):
    ties = 1 + np.array([1, 3]) * 2.0**-11
    x = np.array([*(ties + 1e-12), *(ties - 1e-12), *ties, 65519.9999999, 1e300, 1e-300, math.nan])
    x = np.concatenate([x, -x])
    found = ft.jit(lambda x: x.astype("float16"))(jnp.array(x, "float64"))
    with np.errstate(over="ignore"):
        assert repr(found.tolist()) == repr(x.astype(np.float16).tolist())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_updates_in_half_precision(cpu_code, dtype):
    x = np.arange(12).astype(dtype)
    found = ft.jit(lambda x, i: (x.at[::-1].add(x), x.at[i].max(9), x.at[1:3].multiply(2)))(x, 4)
    assert found[0].tolist() == [11] * 12
    assert found[1][3:6].tolist() == [3, 9, 5] and found[2][:4].tolist() == [0, 2, 4, 3]


def test_empty_arrays_pass_through_control_flow(cpu_code):
    def function(x, n):
        chosen = lax.switch(n, [jnp.sin, jnp.cos], x * 2)
        count_up = lambda row: lax.while_loop(lambda r: r.sum() < 9, lambda r: r + 1, row)
        return chosen, ft.vmap(count_up)(x), x.sum() + n

    chosen, counted, total = ft.jit(function)(jnp.ones((0, 7)), 1)
    assert chosen.shape == counted.shape == (0, 7) and total == 1


def test_every_part_of_a_concatenation_sees_a_value_that_one_of_them_could_store():
    x, y = np.arange(1285, dtype=np.int32).reshape(257, 5), np.arange(1, 6, dtype=np.int32)
    found = ft.jit(lambda x, y: jnp.pad(x // y, [(1, 2), (2, 1)], "wrap"))(x, y)
    np.testing.assert_array_equal(found, np.pad(x // y, [(1, 2), (2, 1)], "wrap"))


@ft.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    number: object


class Pair(typing.NamedTuple, typing.Generic[typing.AnyStr]):
    number: object


@dataclasses.dataclass
class Layer:
    weights: object
    number: object


ft.tree_util.register_dataclass(Layer, ["weights"], ["number"])

# How to wrap a number, how to get it back, and whether the argument must be declared static.
WRAPPINGS = {
    "tuple": (lambda n: ((n,),), lambda x: x[0][0], True),
    "named tuple": (Pair, lambda x: x.number, True),
    "frozenset": (lambda n: frozenset([n]), min, True),
    "nested dataclass": (lambda n: Options(Options((n,))), lambda x: x.number.number[0], True),
    "static node": (Options, lambda x: x.number, False),
    "static field": (lambda n: Layer(jnp.ones(2), n), lambda x: x.number, False),
    "dictionary key": (lambda n: {n: jnp.ones(2)}, min, False),
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_numbers_that_are_equal_but_not_the_same_get_their_own_traces(name):
    (wrap, unwrap, is_static), seen = WRAPPINGS[name], []
    function = ft.jit(lambda x: seen.append(repr(unwrap(x))), static_argnums=[0] * is_static)
    numbers = [1, 1.0, True, 0.0, -0.0, 0]
    for number in numbers * 2:
        function(wrap(number))
    assert seen == list(map(repr, numbers))


def test_literals_that_are_equal_but_not_the_same_get_their_own_code():
    for zero in 0.0, -0.0, 0.0:
        divide = lambda _, x, zero=zero: 1 / (x * zero)
        expected = math.copysign(math.inf, zero)
        assert ft.jit(lambda x, divide=divide: divide(0, x))(2.0) == expected
        assert lax.cond(jnp.array(True), divide, divide, 0, 2.0) == expected


@pytest.mark.parametrize(
    "cuts",
    [
        [np.s_[:, :2], np.s_[:, 2:]],
        [np.s_[:, 2:], np.s_[:, :2]],
        [np.s_[:, :2], np.s_[:, 2:5]],
        [np.s_[:2, :2], np.s_[:2, 2:]],
        [np.s_[:, ::2], np.s_[:, 3:]],
    ],
)
def test_slices_are_rejoined_only_if_they_make_up_their_array(cuts):
    x = np.arange(18, dtype=np.float32).reshape(3, 6)
    joined = lambda xp, x, y: [xp.concatenate([x[cuts[0]], z[cuts[1]]], 1) for z in (x, y)]
    found = ft.jit(lambda x, y: joined(jnp, x, y))(x, -x)
    assert all(map(np.array_equal, found, joined(np, x, -x)))

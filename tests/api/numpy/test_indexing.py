"""Indexing and `.at[]`, against NumPy."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from tests.support.transforms import eager_and_jit


def random_index(rng, shape):
    """Any index that is in range, though its arrays may not broadcast together."""
    items, axis, ellipsis = [], 0, False
    bound = lambda n: None if rng.random() < 0.3 else int(rng.integers(-n - 2, n + 3))
    while axis < len(shape) and rng.random() < 0.9:
        n, kind = shape[axis], rng.choice(list("iissaaAzmnEb"))
        used = 1
        if kind == "i" and n:
            items.append(int(rng.integers(-n, n)))
        elif kind in "aAz" and n:
            size = {"a": (3,), "A": (2, 1), "z": ()}[kind]
            items.append(np.asarray(rng.integers(-n, n, size)))
        elif kind == "m":
            used = int(rng.integers(1, len(shape) - axis + 1))
            items.append(rng.random(shape[axis : axis + used]) < 0.5)
        elif kind in "nb":
            items.append(None if kind == "n" else bool(rng.random() < 0.8))
            used = 0
        elif kind == "E" and not ellipsis:
            items.append(...)
            used, ellipsis = int(rng.integers(0, len(shape) - axis + 1)), True
        else:
            items.append(slice(bound(n), bound(n), [None, None, 1, 2, -1, -2][rng.integers(6)]))
        axis += used
    return tuple(items + [slice(None)] * (len(shape) - axis) * ellipsis)


def random_cases(seed, count):
    rng = np.random.default_rng(seed)
    while count:
        shape = tuple(rng.choice([0, 1, 2, 3, 3, 4, 4, 5], rng.integers(0, 5)).tolist())
        x, index = rng.integers(-9, 9, shape).astype(np.float32), random_index(rng, shape)
        try:
            selected = x[index]
        except IndexError:
            with pytest.raises(IndexError):
                jnp.asarray(x)[index]
            continue
        values = rng.integers(1, 4, selected.shape[rng.integers(selected.ndim + 1) :])
        yield x, index, values.astype(np.float32)
        count -= 1


def updated(x, index, values, ufunc=None):
    result = np.array(x)
    if ufunc is None:
        result[index] = values
    else:
        flat = np.arange(x.size).reshape(x.shape)[index]
        ufunc.at(result.reshape(-1), flat.ravel(), np.broadcast_to(values, flat.shape).ravel())
    return result


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def primitives(function, *args):
    return [equation.primitive.name for equation in ft.make_jaxpr(function)(*args).equations]


def test_random_reads():
    for x, index, _ in random_cases(0, 800):
        assert_same(jnp.asarray(x)[index], x[index])
        assert_same(jnp.asarray(x).at[index].get(mode="fill"), x[index])


@pytest.mark.parametrize(
    ("method", "ufunc"),
    [
        ("set", None),
        ("add", np.add),
        ("subtract", np.subtract),
        ("multiply", np.multiply),
        ("min", np.minimum),
        ("max", np.maximum),
    ],
)
def test_random_updates(method, ufunc):
    for x, index, values in random_cases(len(method), 600 if ufunc is None else 150):
        actual = getattr(jnp.asarray(x).at[index], method)(values)
        assert_same(actual, updated(x, index, values, ufunc))


def test_random_indices_compiled():
    for x, index, values in random_cases(2, 40):
        is_traced = [isinstance(item, np.ndarray) and item.dtype != bool for item in index]

        def use(x, values, arrays, index=index):
            full = tuple(item if array is None else array for item, array in zip(index, arrays))
            gradient = ft.grad(lambda x: (x[full] * values).sum())(x)
            return x[full], x.at[full].add(values), gradient

        arrays = [item if flag else None for item, flag in zip(index, is_traced)]
        selected, added, gradient = ft.jit(use)(x, values, arrays)
        assert_same(selected, x[index])
        assert_same(added, updated(x, index, values, np.add))
        assert_same(gradient, updated(np.zeros_like(x), index, values, np.add))


X = np.arange(12, dtype=np.float32).reshape(3, 4)


@eager_and_jit
@pytest.mark.parametrize("dtype", [np.int32, np.int8])
def test_modes(wrap, dtype):
    def use(x, i):
        return {
            "plain": x[i],
            "fill": x.at[i].get(mode="fill"),
            "fill value": x.at[i].get(mode="drop", fill_value=9),
            "no wrapping": x.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False),
            "take": jnp.take(x.astype(jnp.uint8), i),
            "take clip": jnp.take(x, i, mode="clip"),
            "take wrap": jnp.take(x, i, mode="wrap"),
            "drop": x.at[i].add(10),
            "clip": x.at[i].add(10, mode="clip", unique_indices=True),
            "static": x.at[7].set(0, mode="clip").at[-7].set(0, mode="drop"),
        }

    found = wrap(use)(jnp.array([1.0, 2, 3]), jnp.array([-4, -1, 1, 3], dtype))
    np.testing.assert_equal(
        {name: values.tolist() for name, values in found.items()},
        {
            "plain": [1, 3, 2, 3],
            "fill": [np.nan, 3, 2, np.nan],
            "fill value": [9, 3, 2, 9],
            "no wrapping": [0, 0, 2, 0],
            "take": [255, 3, 2, 255],
            "take clip": [1, 1, 2, 3],
            "take wrap": [3, 3, 2, 1],
            "drop": [1, 12, 13],
            "clip": [11, 12, 23],
            "static": [1, 2, 0],
        },
    )


def test_extreme_indices_do_not_wrap_round():
    x = jnp.arange(300)
    assert x[jnp.int8(-1)] == 299
    assert x[np.array([2**32 + 1])].tolist() == [299]
    assert x[jnp.uint32(2**32 - 1)] == 299


@eager_and_jit
@pytest.mark.parametrize(
    ("use", "error", "pattern"),
    [
        (lambda x: x[3], IndexError, "Index 3 is out of bounds for axis 0 with size 3"),
        (lambda x: x.at[:, np.int64(-5)].set(0), IndexError, "axis 1 with size 4"),
        (lambda x: x[0, 0, 0], IndexError, "Too many indices"),
        (lambda x: x[..., 0, ...], IndexError, "one ellipsis"),
        (lambda x: x[np.ones(4, bool)], IndexError, "does not match"),
        (lambda x: x.at[np.ones(4, bool)].set(0), IndexError, "does not match"),
        (lambda x: x[:0][np.zeros(1, int)], IndexError, "empty axis"),
        (lambda x: x[1.0], TypeError, "integer or boolean"),
        (lambda x: x[:1.5], TypeError, "must be integers"),
        (lambda x: x.at[0].set(x), ValueError, "cannot be broadcast"),
        (lambda x: x.at[0].get(mode="wrap"), ValueError, "`mode`"),
    ],
)
def test_bad_indices(wrap, use, error, pattern):
    with pytest.raises(error, match=pattern):
        wrap(use)(jnp.asarray(X))


def test_traced_slices_and_masks_cannot_decide_a_shape():
    with pytest.raises(TypeError, match="dynamic_slice"):
        ft.jit(lambda x, i: x[i : i + 1])(X, 1)
    with pytest.raises(TypeError, match="boolean mask"):
        ft.jit(lambda x: x[x > 0])(X)


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (lambda x: x > 4, -1.0),
        (lambda x: x[:, 0] > 2, np.float32([1, 2, 3, 4])),
        (lambda x: (slice(1, None), x[0] > 1), -1.0),
        (lambda x: (..., x[0] > 1, None), -1.0),
        (lambda x: (x[:, 0] > 2, 1), -1.0),
        (lambda x: x[0, 0] > 2, -1.0),
    ],
)
def test_update_through_a_traced_mask(index, value):
    assert_same(ft.jit(lambda x: x.at[index(x)].set(value))(X), updated(X, index(X), value))


def test_updates_keep_the_type_of_the_array():
    flags = jnp.array([True, False, False]).at[jnp.array([1, 1])].add(True)
    assert_same(flags, np.array([True, True, False]))
    with pytest.warns(FutureWarning, match="lose information"):
        scaled = jnp.array([2**24 + 1, 4]).at[1].multiply(1.5)
    assert_same(scaled, np.int32([2**24 + 1, 6]))


def test_static_indices_are_views_and_updates_are_one_scatter():
    assert primitives(lambda x: x[1, ::-2], X) == ["slice", "flip", "reshape"]
    assert primitives(lambda x: x[...], X) == []
    for use in (lambda x, i: x.at[1:].set(0.0), lambda x, i: x.at[i].add(x[0])):
        equations = ft.make_jaxpr(use)(X, 1).equations
        (scatter,) = [e for e in equations if e.primitive.name == "scatter"]
        assert scatter.params["unique"]
        assert len(scatter.operands) == 3  # the array, the updates and one index

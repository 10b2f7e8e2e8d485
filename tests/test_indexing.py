"""Indexing and `.at[]`, against NumPy."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp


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
    for x, index, _ in random_cases(0, 1500):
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
    for x, index, values in random_cases(len(method), 1000 if ufunc is None else 250):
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

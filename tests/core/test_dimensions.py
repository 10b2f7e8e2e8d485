"""Symbolic dimensions, against the shapes that integers in their place give."""

import itertools
import operator

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import export, lax, nn, random
from functrace.core.dimensions import InconclusiveDimensionOperation, max_dim, min_dim
from functrace.experimental import sparse

B, T = export.symbolic_shape("b, t", constraints=["t >= 2"])
VALUES = [(1, 2), (3, 7), (8, 4)]
CHANNELS_LAST = {"dimension_numbers": ("NWC", "WIO", "NWC")}


def value(length, b, t):
    return eval(str(length), {"b": b, "t": t, "floordiv": operator.floordiv})


def test_arithmetic_and_comparisons_agree_with_integers():
    rng, decided = np.random.default_rng(0), 0
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    for _ in range(60):
        known = [(B, [1, 3, 8]), (T, [2, 7, 4]), (2, [2] * 3), (-3, [-3] * 3)]
        for _ in range(4):
            (x, xs), (y, ys) = (known[i] for i in rng.integers(len(known), size=2))
            apply = rng.choice([*operations, max_dim, min_dim])
            try:
                known.append((apply(x, y), list(map(apply, xs, ys))))
            except (InconclusiveDimensionOperation, ZeroDivisionError):
                continue
        for (x, xs), (y, ys) in itertools.combinations(known, 2):
            assert [value(y, *pair) for pair in VALUES] == ys
            try:
                answer = x >= y
            except InconclusiveDimensionOperation:
                continue
            decided += 1
            assert list(map(operator.ge, xs, ys)) == [answer] * 3
    assert decided > 300


def test_what_is_certain_simplifies_and_the_rest_raises():
    assert (B * T + T) // (B + 1) == T and (4 * B + 3) % 2 == 1 and min_dim(T, 2) == 2
    assert export.symbolic_shape("2*b + 1, ...", like=(5, 4, 3)) == (B + 1 + B, 4, 3)
    assert export.is_symbolic_dim(B) and not export.is_symbolic_dim(B - B) and B != T
    for question in lambda: B > T, lambda: T > 2, lambda: int(B), lambda: range(B):
        with pytest.raises(InconclusiveDimensionOperation):
            question()
    with pytest.raises(TypeError, match="has no value"):
        jnp.asarray(B)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(-1, 4).mean(0) / x.shape[0] ** 0.5,
        lambda x: [x[:, 1:], x[:, ::-2], x[:, :5], x[:, -3:], x[0, -1], x[:, x.shape[1] - 1]],
        lambda x: x.at[:, 1:].add(x[:, :-1]),
        lambda x: jnp.split(jnp.concatenate([x, jnp.tile(x[:1], (x.shape[0], 1, 1))]), 2),
        lambda x: [jnp.arange(1, x.shape[1], 3), jnp.tri(x.shape[1]), jnp.array(x.shape)],
        lambda x: nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
        lambda x: random.bernoulli(random.key(0), 0.5, x.shape),
        lambda x: lax.conv_general_dilated(x, np.ones((3, 8, 2)), [2], "SAME", **CHANNELS_LAST),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1)),
        lambda x: lax.scan(lambda c, row: (c + row, c), x[:, 0], x.swapaxes(0, 1)),
        lambda x: ft.grad(lambda x: ft.vmap(jnp.cumsum)(x).var())(x),
        lambda x: sparse.BCOO.fromdense(x[:, 0], nse=1) @ np.ones((8, 3)),
    ],
)
def test_shapes_agree_with_those_of_integers(function):
    def shapes(b, t):
        found = ft.eval_shape(function, ft.ShapeDtypeStruct((b, t, 8), "float32"))
        return [x.shape for x in ft.tree.leaves(found)]

    symbolic = shapes(B, T)
    for pair in VALUES:
        assert [tuple(value(n, *pair) for n in shape) for shape in symbolic] == shapes(*pair)

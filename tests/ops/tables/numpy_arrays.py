"""Creation, shapes, basic reductions, products and indexing in functrace.numpy."""

import numpy as np

import functrace.numpy as jnp
from tests.ops.spec import FLOATS, OpSpec

MOVED = (np.float32, np.int8, np.complex64)
SUMMED = (*FLOATS, np.int32, np.complex64)
BLOCK = np.ones((2, 3), np.float32)


def row(name, samples, dtypes=MOVED, **options):
    return OpSpec(name, getattr(jnp, name), getattr(np, name), samples, dtypes, **options)


def both(name, call, samples, dtypes=MOVED, **options):
    """A row for `call(module, *arguments)`, which is spelled alike in both libraries."""
    ours, theirs = (lambda *args: call(jnp, *args)), (lambda *args: call(np, *args))
    return OpSpec(name, ours, theirs, samples, dtypes, **options)


def of(shape, *option_sets):
    """One array of this shape, with each tuple of further arguments."""
    return lambda make: [(make(*shape), *options) for options in option_sets or [()]]


def lists(*shapes, options=((),)):
    return lambda make: [([make(*shape) for shape in shapes], *extra) for extra in options]


def over_axes(make):
    return [(make(3, 5), 1), (make(3, 5), None), (make(2, 3, 5), (0, -1)), (make(3), ()), (make(),)]


def masked(name, dtypes=SUMMED, **keywords):
    call = lambda xp, x, mask: getattr(xp, name)(x, 1, keepdims=True, where=mask, **keywords)
    samples = lambda make: [(make(3, 7), make.mask(7) | (np.arange(7) < 2))]
    return both(f"{name}_where", call, samples, dtypes)


def in_place(function):
    def reference(x, *args):
        x = x.copy()
        function(x, *args)
        return x

    return reference


def writer(name, samples):
    ours = lambda *args: getattr(jnp, name)(*args, inplace=False)
    return OpSpec(name, ours, in_place(getattr(np, name)), samples, MOVED)


def at(method, ufunc, dtypes=SUMMED, low=-2.0):
    def samples(make):
        index = make.indices(4, low=-3, high=3)
        return [(make(5, 3, 3, low=low), index, make(2, 4, 1, low=low))]

    ours = lambda x, i, v: getattr(x.at[1::2, i], method)(v)
    theirs = in_place(lambda x, i, v: ufunc(x, np.s_[1::2, i], v))
    return OpSpec(f"at_{method}", ours, theirs, samples, dtypes, tolerance=4)


PAIRS = [((3, 5), (5, 3)), ((5,), (5,)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5, 1))]
PAIRS += [((3, 5), (2, 5, 3)), ((2, 1, 4, 3, 5), (3, 4, 5, 2)), ((3, 0), (0, 2))]
products = lambda make: [(make(*a), make(*b)) for a, b in PAIRS]

SPECS = [
    both("array", lambda xp, x, y: xp.array([[x, y], (y, x)]), lambda make: [(make(3), make(3))]),
    both("full", lambda xp, x: xp.full((2, 3), x), of((3,))),
    both("like", lambda xp, x: (xp.zeros_like(x), xp.ones_like(x), xp.full_like(x, 3)), of((3,))),
    row("linspace", lambda make: [(make(3), make(), 5), (make(), make(), 4, False, True)], FLOATS),
    row("logspace", lambda make: [(make(3), make(), 5, True, 2.0)], FLOATS[:2]),
    row("geomspace", lambda make: [(make(3, low=0.5), make(low=0.5), 5)], FLOATS[:2]),
    both(
        "meshgrid",
        lambda xp, *xs: list(xp.meshgrid(*xs)),
        lambda make: [(make(3), make(5), make(2))],
    ),
    both(
        "r_", lambda xp, x: (xp.r_[x, 0, x], xp.c_[x, x], xp.r_["0,2", x, x]), of((3,)), FLOATS[:1]
    ),
    row(
        "reshape",
        of((3, 4), ((2, -1),), (12,), ((2, 6), "F")),
        bad_inputs=[((BLOCK, (4, -1)), TypeError, "cannot be reshaped")],
    ),
    row("ravel", of((3, 5), (), ("F",))),
    row(
        "transpose",
        of((2, 3, 5), ((1, -1, 0),), ()),
        bad_inputs=[((BLOCK, (0, 0)), ValueError, "repeated")],
    ),
    row("matrix_transpose", of((2, 3, 5))),
    row("swapaxes", of((2, 3, 5), (0, -1))),
    row("moveaxis", of((2, 3, 5), (0, -1), ((0, 1), (2, 0)))),
    row("rollaxis", of((2, 3, 5), (2,), (0, 3), (0, -1))),
    row("squeeze", of((1, 3, 1), (), (-1,)), bad_inputs=[((BLOCK, 0), ValueError, "not 1")]),
    row("expand_dims", of((3, 5), (1,), ((0, -1),))),
    *(row(f"atleast_{n}d", lambda make: [(make(3),), (make(),), (make(2, 3),)]) for n in (1, 2, 3)),
    row("broadcast_to", of((3, 1), ((2, 3, 5),))),
    row("broadcast_arrays", lambda make: [(make(3, 1), make(5))]),
    row("flip", of((3, 5), (1,), ())),
    row("fliplr", of((3, 5))),
    row("flipud", of((3, 5))),
    row("rot90", of((3, 5, 2), (1,), (2,), (-1, (2, 0)), (4,))),
    row(
        "concatenate",
        lambda make: [
            *lists((3, 2), (3, 0), (3, 5), options=[(1,), (None,)])(make),
            (make(2, 3, 4), 1),
        ],
        bad_inputs=[(([BLOCK, BLOCK.T],), TypeError, "Cannot concatenate")],
    ),
    row(
        "stack",
        lambda make: [([make(3, 5), make(3, 5)], -1), (make(2, 3), 1)],
        bad_inputs=[(([BLOCK, BLOCK.T],), ValueError, "same shape")],
    ),
    *(row(name, lists((3,), (3,))) for name in ("vstack", "hstack", "dstack", "column_stack")),
    row("block", lambda make: [([[make(2, 3), make(2, 1)], [make(3), make()]],)]),
    row(
        "split",
        of((3, 6), (3, 1), ([1, 1, 9], -1), ([4, 2], 1), ([-1],)),
        bad_inputs=[((BLOCK, 2, 1), ValueError, "equal division")],
    ),
    row("array_split", of((7,), (3,), (9,))),
    *(row(name, of((2, 4, 6), (2,))) for name in ("vsplit", "hsplit", "dsplit")),
    both("unstack", lambda xp, x: xp.unstack(x, axis=1), of((3, 2))),
    row("tile", of((2, 3), ((2, 1, 2),), (2,), (0,))),
    row("repeat", of((2, 3), (2, 1), (3,), ([2, 0, 1], 1))),
    OpSpec(
        "repeat_traced",
        lambda x, counts: jnp.repeat(x, counts, 1, total_repeat_length=5),
        lambda x, counts: np.repeat(x, counts, 1),
        lambda make: [(make(2, 4), make.rng.permutation(np.int32([0, 2, 0, 3])))],
    ),
    row("resize", of((2, 3), ((3, 5),), (4,))),
    row("roll", of((3, 5), (2, 1), (-4,), ((1, 7), (0, 1)), (1, (0, 0)))),
    both(
        "roll_traced",
        lambda xp, x, n: xp.roll(x, n, 1),
        lambda make: [(make(3, 5), make.indices(low=-9, high=9))],
    ),
    *(row(name, of((2, 3, 5), (), (1,), (-1,))) for name in ("tril", "triu")),
    row("diagonal", of((3, 5, 2), (), (1,), (-1, 2, 1), (7,))),
    row("trace", of((3, 5, 2), (), (1,), (-1, 2, 1)), SUMMED),
    row("diag", lambda make: [(make(3), 1), (make(3), -2), (make(3, 5), 1)]),
    row("diagflat", of((2, 2), (), (1,))),
    *(row(name, over_axes, SUMMED, tolerance=2) for name in ("sum", "prod", "mean", "var")),
    row("std", lambda make: over_axes(make)[:3], SUMMED),
    *(
        row(name, over_axes, SUMMED, bad_inputs=[((BLOCK[:0],), ValueError, "zero-size")])
        for name in ("max", "min")
    ),
    row("ptp", over_axes, FLOATS),
    *(row(name, over_axes, (np.bool_, np.int8)) for name in ("all", "any", "count_nonzero")),
    *(masked(name, initial=1) for name in ("sum", "prod", "max", "min")),
    masked("mean"),
    masked("var", ddof=1),
    *(row(name, of((3, 5), (1,), ()), (*FLOATS, np.int8)) for name in ("argmax", "argmin")),
    *(row(name, of((3, 3), (1,), ()), SUMMED) for name in ("cumsum", "cumprod")),
    both(
        "cumulative_sum", lambda xp, x: xp.cumulative_sum(x, include_initial=True), of((5,)), SUMMED
    ),
    both(
        "cumulative_prod",
        lambda xp, x: xp.cumulative_prod(x, include_initial=True),
        of((5,)),
        SUMMED,
    ),
    *(
        both(
            f"{name}_{method}",
            lambda xp, *args, n=name, m=method: getattr(getattr(xp, n), m)(*args),
            samples,
            FLOATS[:2],
        )
        for name in ("add", "subtract", "maximum", "logaddexp")
        for method, samples in {
            "reduce": of((3, 5), (1,), ()),
            "accumulate": of((3, 5), (1,)),
            "reduceat": of((7, 2), ([0, 3, 2, 5],)),
            "outer": lambda make: [(make(3), make(2, 2))],
        }.items()
    ),
    row(
        "matmul",
        products,
        (*SUMMED, np.bool_),
        bad_inputs=[((BLOCK, BLOCK), TypeError, r"shapes \(2, 3\) and \(2, 3\)")],
    ),
    row("dot", lambda make: [*products(make), (make(), make(3))], SUMMED),
    both("slices", lambda xp, x: x[1, None, ::-2, ..., 1:], of((3, 5, 3))),
    both(
        "index_arrays",
        lambda xp, x, i, j: (x[:, i, j], x[j, 1:, i]),
        lambda make: [(make(3, 3, 3), make.indices(2, 1, low=-3, high=3), make.indices(5, high=3))],
    ),
    at("set", np.ndarray.__setitem__, MOVED),
    at("add", np.add.at),
    at("subtract", np.subtract.at),
    at("multiply", np.multiply.at),
    at("divide", np.divide.at, FLOATS, low=0.5),
    at("power", np.power.at, FLOATS[:2], low=0.5),
    at("min", np.minimum.at, FLOATS),
    at("max", np.maximum.at, FLOATS),
    OpSpec(
        "at_mask",
        lambda x, mask, v: x.at[:, mask].multiply(v),
        lambda x, mask, v: np.where(mask[:, None], x * v, x),
        lambda make: [(make(3, 5, 2), make.mask(5), make())],
    ),
    OpSpec(
        "at_apply",
        lambda x, i: x.at[i].apply(jnp.sin),
        in_place(np.sin.at),
        lambda make: [(make(5, 2), make.indices(6, high=4))],
    ),
    row(
        "take",
        lambda make: [
            (make(3, 5, 2), make.indices(2, 3, low=-5, high=5), axis) for axis in (1, None)
        ],
    ),
    row(
        "take_along_axis",
        lambda make: [
            (make(*shape), make.indices(*lengths, low=-3, high=3), axis)
            for shape, lengths, axis in [
                ((3, 5), (3, 2), 1),
                ((3, 5, 2), (1, 4, 1), 1),
                ((3, 1), (2, 4), 0),
                ((3, 5), (4,), None),
            ]
        ],
        bad_inputs=[((BLOCK, np.int32([0]), 1), ValueError, "do not suit")],
    ),
    writer(
        "put_along_axis", lambda make: [(make(3, 5), make.indices(3, 1, high=5), make(3, 1), 1)]
    ),
    writer(
        "put",
        lambda make: [
            (make(3, 5), make.indices(5, low=-30, high=30), make(2), mode)
            for mode in ("wrap", "clip")
        ],
    ),
    writer("place", lambda make: [(make(3, 5), make.mask(3, 5), make(3))]),
    writer(
        "fill_diagonal",
        lambda make: [
            (make(3, 5), make(2)),
            (make(7, 3), 1, True),
            (make(7, 3), 1),
            (make(2, 2, 2), 1),
        ],
    ),
    row(
        "choose",
        lambda make: [
            (make.indices(5, low=-4, high=4), [make(5), make(3, 1)], None, mode)
            for mode in ("wrap", "clip")
        ],
    ),
    OpSpec(
        "compress",
        lambda mask, x: jnp.compress(mask, x, 1, size=5, fill_value=7),
        lambda mask, x: np.pad(np.compress(mask, x, 1), [(0, 0), (0, 5)], constant_values=7)[:, :5],
        lambda make: [(make.mask(7), make(3, 7))],
    ),
]

"""Functions of one member's float32[6, n] slice `x` and a shared float32[n] `w`, for n members.

Each takes `ft`, which is functrace or JAX, and the name of the axis.
"""

import numpy as np


def ring(ft, name):
    count = ft.lax.axis_size(name)
    return [(k, (k + 1) % count) for k in range(count)]


def sums_of_a_tree(ft, name, x, w):
    mixed = {"x": x, "w": w, "half": (8 * x).round().astype("bfloat16"), "none": x[:0]}
    return ft.lax.psum((mixed, x > 0), name), ft.lax.pmean([x * w, (4 * x).astype(int)], name)


def complex_sums(ft, name, x, w):
    return abs(ft.lax.psum(x + 1j * w, name)), ft.lax.all_gather(x * 1j, name).imag


def extremes(ft, name, x, w):
    x = ft.lax.stop_gradient(x)
    counts = (50 * x).astype(int)
    return ft.lax.pmax((x, counts, counts.astype("uint8"), x > 1), name), ft.lax.pmin(x, name) * w


def gathers(ft, name, x, w):
    return [
        ft.lax.all_gather((x, w, x.argmax()), name),
        ft.lax.all_gather(x, name, axis=2),
        ft.lax.all_gather([x, x.T], name, axis=1, tiled=True),
    ]


def scatters(ft, name, x, w):
    return [
        ft.lax.psum_scatter(x * w, name, scatter_dimension=1),
        ft.lax.psum_scatter((x, w), name, tiled=True),
    ]


def swaps(ft, name, x, w):
    return ft.lax.all_to_all(x * w, name, 1, 1), ft.lax.all_to_all(x, name, 0, 1, tiled=True)


def permutations(ft, name, x, w):
    shuffled = ft.lax.pshuffle(x, name, np.roll(range(ft.lax.axis_size(name)), 2).tolist())
    return ft.lax.ppermute((x, w), name, ring(ft, name)), shuffled * ft.lax.axis_index(name)


def in_a_scan(ft, name, x, w):
    def step(carry, row):
        carry = ft.lax.ppermute(carry, name, ring(ft, name)) * 0.5 + row * ft.lax.psum(w, name)
        return ft.numpy.tanh(carry), ft.lax.pmean(carry, name)

    return ft.lax.scan(step, w, x)


def with_no_mapped_operand(ft, name, x, w):
    inner = ft.jit(lambda w: w * ft.lax.axis_index(name) + ft.lax.psum(w, name))
    return ft.lax.fori_loop(0, 2, lambda _, y: inner(y), w)


def in_a_branch(ft, name, x, w):
    total = ft.lax.psum(x.sum(), name)
    branches = lambda: ft.lax.psum(x * w, name), lambda: x * ft.lax.pmean(x, name)
    return ft.lax.cond(total > 0, *branches), ft.lax.cond(total <= 0, *branches)


def used_by_one_member(ft, name, x, w):
    ft.lax.psum(x * 3, name)
    total = ft.lax.psum(x * w, name)
    return ft.lax.cond(ft.lax.axis_index(name) == 0, lambda: total * x, lambda: x)


def in_a_checkpoint(ft, name, x, w):
    return ft.checkpoint(lambda x: ft.numpy.sin(ft.lax.psum(x * w, name)) * x)(x)


def in_custom_rules(ft, name, x, w):
    @ft.custom_vjp
    def shared(y):
        return y

    @ft.custom_jvp
    def scaled(y):
        return y * ft.lax.pmean(y, name)

    shared.defvjp(lambda y: (y, None), lambda _, g: (ft.lax.psum(g, name),))
    scaled.defjvp(lambda ys, ts: (scaled(*ys), 3 * ft.lax.psum(ts[0], name)))
    return scaled(shared(x) * w) * shared(w)


def under_another_vmap(ft, name, x, w):
    def row(y):
        both = ft.lax.psum((y, w), (name, "rows")), ft.lax.all_gather((y, w), name, axis=1)
        return both, ft.lax.psum_scatter(y, name), ft.lax.axis_index((name, "rows"))

    return ft.vmap(row, axis_name="rows")(x)


def in_a_while_loop(ft, name, x, w):
    going = lambda y: ft.lax.psum(abs(y).sum(), name) < 500
    return ft.lax.while_loop(going, lambda y: 2 * y + ft.lax.pmean(y * w, name), x)


PLAIN = [sums_of_a_tree, complex_sums, extremes, gathers, scatters, swaps, permutations]
CASES = [
    *PLAIN,
    in_a_scan,
    with_no_mapped_operand,
    in_a_branch,
    used_by_one_member,
    in_a_checkpoint,
    in_custom_rules,
    under_another_vmap,
    in_a_while_loop,
]


def arguments(count):
    rng = np.random.default_rng(count)
    return rng.standard_normal((count, 6, count), np.float32), rng.random(count, np.float32)


def loss_of(ft, results):
    floats = [y for y in ft.tree.leaves(results) if y.dtype == np.float32]
    return sum((y.ravel() * np.cos(np.arange(y.size) + k)).sum() for k, y in enumerate(floats))


def with_gradients(ft, case, name):
    """A member's results, and the gradients that it finds for a loss of its own."""

    def loss(x, w):
        results = case(ft, name, x, w)
        return loss_of(ft, results) * (1 + ft.lax.axis_index(name)), results

    return ft.grad(loss, (0, 1), has_aux=True)


def assert_same(ft, found, expected, message=""):
    for x, y in zip(ft.tree.leaves(found), ft.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), message
        x, y = np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64)
        np.testing.assert_allclose(x, y, 1e-4, 1e-5 * np.abs(y).max(initial=1), err_msg=message)

"""The names that a listing uses, and plain Python forms of them to check the real ones against."""

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn, random
from tests.fuzz.listing import sample

_MAX_PLAIN_MAP = 5


def scan(body, carries, sequences, length, reverse):
    def step(state, items):
        results = body(*state, *items)
        return results[: len(carries)], results[len(carries) :]

    final, stacks = lax.scan(step, carries, sequences, length, reverse=reverse)
    return (*final, *stacks)


def repeat(body, count, carries):
    """A while loop of `count` passes. The body takes the number of the pass first."""
    step = lambda state: (state[0] + 1, *body(*state))
    return lax.while_loop(lambda state: state[0] < count, step, (jnp.int32(0), *carries))[1:]


def pushed(body, primals, tangents):
    results, slopes = ft.jvp(body, primals, tangents)
    return (*results, *slopes)


def pulled(body, primals, cotangents):
    results, pull = ft.vjp(body, *primals)
    return (*results, *pull(cotangents))


def _map_by_loop(body, in_axes, out_axes):
    def mapped(*operands):
        count = next(x.shape[axis] for x, axis in zip(operands, in_axes) if axis is not None)
        if not 0 < count <= _MAX_PLAIN_MAP:
            return ft.vmap(body, in_axes, out_axes)(*operands)
        lane = lambda x, axis, i: x if axis is None else lax.index_in_dim(x, i, axis, False)
        results = [body(*map(lane, operands, in_axes, [i] * len(in_axes))) for i in range(count)]
        return tuple(map(jnp.stack, zip(*results), out_axes))

    return mapped


NAMES = {"jnp": jnp, "lax": lax, "nn": nn, "random": random, "inf": np.inf, "nan": np.nan}
NAMES |= {f.__name__: f for f in (scan, repeat, pushed, pulled)}
NAMES |= {"vmap": ft.vmap, "jit": ft.jit, "checkpoint": ft.checkpoint}
NAMES["sample"] = lambda seed, shape, dtype, flavour: jnp.array(
    sample(seed, shape, dtype, flavour), dtype
)
NAMES["leaves_residue"] = lambda difference: abs(difference) > 0
PLAIN_NAMES = NAMES | {"vmap": _map_by_loop, "jit": lambda f: f, "checkpoint": lambda f: f}
# The noise that excuses rounding would excuse a residue too, so the reference states the answer.
PLAIN_NAMES["leaves_residue"] = lambda difference: jnp.zeros(difference.shape, bool)


def load(listing, names):
    """The listing's function, and new arrays for its arguments."""
    scope = dict(names)
    exec(str(listing), scope)
    return scope["main"], [scope[x.value.name] for x in listing.arguments]

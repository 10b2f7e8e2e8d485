"""How the time to trace, transform and compile grows with the size of a program.

    python benchmarks/scaling.py [--equations 10000 100000] [--leaves 1000 10000] [--only NAME]

Times are processor seconds, with the disk cache off.
"""

import argparse
import time

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


def chain(count):
    """Pointwise operations, each on the result of the one before."""

    def function(x):
        for step in range(count // 4):
            x = abs(x * (1 + step / count) - 0.5) * 0.25
        return x.sum()

    return function, jnp.ones(64)


def layers(count):
    """Small products and reductions, so that there are many kernels."""

    def function(w):
        x = w
        for _ in range(count // 6):
            x = x @ w
            x = jnp.tanh(x - x.sum(0)) + x
        return x.sum()

    return function, jnp.ones((16, 16)) / 16


def updates(count):
    """Writes into one array, as an unrolled Python loop makes them."""

    def function(x):
        for step in range(count // 4):
            x = x.at[step % 100].set(x[step % 97] * 0.5)
        return x.sum()

    return function, jnp.ones(100)


def branches(count):
    """One branch after another."""

    def function(x):
        for _ in range(count // 7):
            x = lax.cond(x[0] > 0, lambda x: x * 0.5, lambda x: x + 1, x)
        return x.sum()

    return function, jnp.ones(100)


def gradient(count):
    """The gradient of `layers`, whose values live long."""
    function, w = layers(count // 3)
    return lambda w: ft.grad(function)(w).sum(), w


def _leaves(count):
    return {f"w{n}": jnp.ones(8 + n % 3) for n in range(count)}


def tree(count):
    """The sum of squares of many parameters."""
    return lambda tree: sum((x * x).sum() for x in tree.values()), _leaves(count)


def stack(count):
    """Many parameters joined into one array."""
    return lambda tree: jnp.concatenate([jnp.abs(x) for x in tree.values()]).max(), _leaves(count)


def carries(count):
    """A loop that carries many parameters."""

    def function(tree):
        halve = lambda _, tree: ft.tree.map(lambda x: 0.5 * x, tree)
        return sum(x[0] for x in lax.fori_loop(0, 3, halve, tree).values())

    return function, _leaves(count)


def stages(function, argument):
    """The seconds that each stage takes. Each transform traces the function afresh."""
    batch, seconds = ft.tree.map(lambda x: jnp.stack([x, x]), argument), {}
    for name, work in {
        "trace": lambda: ft.make_jaxpr(function)(argument),
        "grad": lambda: ft.make_jaxpr(ft.grad(function))(argument),
        "vmap": lambda: ft.make_jaxpr(ft.vmap(function))(batch),
        "jit": lambda: ft.jit(function)(argument),
    }.items():
        start = time.process_time()
        work()
        seconds[name] = time.process_time() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--equations", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--leaves", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--only", help="the name of one program")
    options = parser.parse_args()
    ft.jit(ft.grad(layers(6)[0]))(layers(6)[1])  # loads the back end
    ft.config.update("cache_dir", None)
    sizes = dict.fromkeys([chain, layers, updates, branches, gradient], options.equations)
    for make, counts in (sizes | dict.fromkeys([tree, stack, carries], options.leaves)).items():
        for count in counts if options.only in (None, make.__name__) else ():
            times = (f"{name} {x:6.2f}" for name, x in stages(*make(count)).items())
            print(f"{make.__name__:8} {count:7,}", *times, sep="   ", flush=True)


if __name__ == "__main__":
    main()

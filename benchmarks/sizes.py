"""What a new size costs beside JAX, and how fast size-generic code runs beside specialized code.

    python benchmarks/sizes.py [--device cuda] [--clock process_time] [NAME ...]

A new size is the median first call at nine sizes, after four others. Each library runs in a process
of its own, with an empty disk cache.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit

import numpy as np

SIZES = [41, 57, 96, 130, 45, 77, 101, 64, 83, 119, 52, 138, 71]
RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return scale * RANDOM.standard_normal(shape, np.float32)


def labels(count, *shape):
    return RANDOM.integers(count, size=shape, dtype=np.int32)


def cross_entropy(jx, logits, targets):
    chosen = jx.numpy.take_along_axis(jx.nn.log_softmax(logits), targets[..., None], -1)
    return -chosen.mean()


def smoother(jx):
    """The gradient of a kernel smoother's error on 3n points."""
    jnp, scales = jx.numpy, normal(2)

    def loss(scales, x, y):
        weights = jnp.exp(scales[0] - ((x[:, None] - x) ** 2).sum(-1) * jnp.exp(scales[1]))
        return jnp.mean((weights / weights.sum(1, keepdims=True) @ y - y) ** 2)

    return jx.value_and_grad(loss), lambda n: (scales, normal(3 * n, 3), normal(3 * n))


def perceptron(jx):
    """A training step with batch normalization on 3n examples."""
    layers = [normal(*shape, scale=0.1) for shape in [(20, 128), (128, 128), (128, 10)]]

    def loss(layers, x, y):
        for w in layers[:-1]:
            x = x @ w
            x = jx.nn.relu((x - x.mean(0)) / jx.numpy.sqrt(x.var(0) + 1e-5))
        return cross_entropy(jx, x @ layers[-1], y)

    def step(layers, x, y):
        return [w - 0.1 * slope for w, slope in zip(layers, jx.grad(loss)(layers, x, y))]

    return step, lambda n: (layers, normal(3 * n, 20), labels(10, 3 * n))


def recurrent(jx):
    """The gradient of a GRU over n steps."""
    jnp, weights = jx.numpy, [normal(*shape, scale=0.1) for shape in [(16, 96), (32, 96), (32, 5)]]

    def loss(weights, xs, ys):
        def cell(h, x):
            a, b = x @ weights[0], h @ weights[1]
            reset, kept = jnp.split(jx.nn.sigmoid(a[:, :64] + b[:, :64]), 2, -1)
            return (kept * h + (1 - kept) * jnp.tanh(a[:, 64:] + reset * b[:, 64:]),) * 2

        return cross_entropy(jx, jx.lax.scan(cell, jnp.zeros((8, 32)), xs)[1] @ weights[2], ys)

    return jx.value_and_grad(loss), lambda n: (weights, normal(n, 8, 16), labels(5, n, 8))


def graph(jx):
    """The gradient of two rounds of message passing on n nodes."""
    layers = normal(2, 2, 32, 32, scale=0.1)

    def loss(layers, h, senders, receivers):
        for to_edges, to_nodes in layers:
            messages = jx.nn.relu((h[senders] - h[receivers]) @ to_edges)
            h += jx.numpy.tanh(jx.ops.segment_sum(messages, receivers, len(h)) @ to_nodes)
        return (h.mean(0) ** 2).sum()

    return jx.value_and_grad(loss), lambda n: (layers, normal(n, 32), *labels(n, 2, 5 * n + n % 7))


def signal(jx):
    """Smoothing, a median and a running sum of 37n samples."""
    jnp = jx.numpy

    def features(x):
        x = (x - x.mean()) / x.std()
        smooth = (x[2:] + x[1:-1] + x[:-2]) / 3
        return jnp.sort(smooth)[len(smooth) // 2], jnp.cumsum(smooth), abs(jnp.diff(smooth)).max()

    return features, lambda n: (normal(37 * n),)


PROGRAMS = {f.__name__: f for f in (smoother, perceptron, recurrent, graph, signal)}


def measure(library, name, device, clock):
    """The seconds of a new size; and for functrace, generic code's share of specialized speed."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(JAX_PLATFORMS=device, FUNCTRACE_DEVICE=device, FUNCTRACE_CACHE_DIR=cache)
        jx, now, seconds = importlib.import_module(library), getattr(time, clock), []
        jx.config.update("jax_default_matmul_precision", "highest")
        function, arguments = PROGRAMS[name](jx)
        function = jx.jit(function)
        for size in SIZES:
            given, start = arguments(size), now()
            jx.block_until_ready(function(*given))
            seconds.append(now() - start)
        if library == "jax":
            return statistics.median(seconds[4:]), None
        given = jx.tree.map(jx.numpy.asarray, arguments(109))
        run = lambda: jx.block_until_ready(function(*given))
        generic = min(timeit.repeat(run, number=1, repeat=30))
        function.lower(*given).compile()
        return statistics.median(seconds[4:]), min(
            timeit.repeat(run, number=1, repeat=30)
        ) / generic


def apart(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    options = parser.parse_args()
    print("| Program | New size, ms | JAX, ms | Ratio | Generic speed |\n|---|--:|--:|--:|--:|")
    for name in options.names:
        (ours, speed), (theirs, _) = (
            apart(library, name, options.device, options.clock) for library in ("functrace", "jax")
        )
        times = f"{ours * 1e3:.0f} | {theirs * 1e3:.0f} | {ours / theirs:.3f}"
        print(f"| {name} | {times} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Time and scratch memory of the recurrences, PageRank and k-means as their inputs grow."""

import argparse
import functools

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import algorithms, nn

RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.standard_normal(shape, np.float32))


def report(name, function, *arguments):
    function = ft.jit(function)
    timing = ft.testing.benchmark(function, *arguments)
    scratch = function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    print(f"{name:56} {timing.median * 1e3:8.1f} ms {scratch / 1e6:7.1f} MB", flush=True)


def both_passes(name, layer, *operands):
    report(name, lambda xs: layer(*xs), operands)
    report(f"{name}, gradient", ft.grad(lambda xs: (layer(*xs)[0] ** 2).sum()), operands)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(ft.devices()[0].device_kind)
    for time in 4096, 16_384:
        x, delta, rates = normal(time, 256), abs(normal(time, 256)) / 10, -abs(normal(256, 16))
        maps = normal(time, 16), normal(time, 16)
        both_passes(f"selective_scan, {time} tokens", nn.selective_scan, x, delta, rates, *maps)
        q, k, v = normal(3, time, 4, 64) / 8
        gates = -abs(normal(time, 4)) / 10, nn.sigmoid(normal(time, 4))
        both_passes(f"gated_delta_net, {time} tokens", nn.gated_delta_net, q, k, v, *gates)
    for count in 10**6, 4 * 10**6:
        edges = jnp.asarray(RNG.integers(0, count // 10, (count, 2)))
        rank = functools.partial(algorithms.pagerank, num_nodes=count // 10)
        report(f"pagerank, {count} edges", rank, edges)
    points, fit = normal(100_000, 32), functools.partial(algorithms.kmeans, max_steps=10)
    for count in 64, 256:
        report(f"kmeans, 10 steps, {count} centers", fit, points, points[:count])


if __name__ == "__main__":
    main()

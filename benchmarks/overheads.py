"""Time what Python costs, beside JAX: calls of compiled code, eager operations, and starting up.

    python benchmarks/overheads.py
    python benchmarks/overheads.py --only calls --rounds 30

The arrays are tiny, so the work itself takes no time. The rounds of the two libraries are
interleaved, and each figure is the least of its rounds. JAX's queued work is not timed.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import timeit

import numpy as np

LIBRARIES = ("functrace", "jax")
CALLS = [
    "affine(x)", "affine(host)", "scale(x, 2.0)", "scale(x, by=x)", "scale_static(x, 2)",
    "increment(list_of_100)", "increment(dicts_of_100)", "float(total(x))",
]  # fmt: skip
EAGER = [
    "x + x", "x * 2.0", "x < x", "-x", "x**2", "x % 2", "m @ m", "m @ x", "m.T", "x[1]", "m[1:3]",
    "x.at[1].set(2.0)", "m.reshape(64)", "x.astype('int32')", "x.sum()", "x.mean()", "x.std()",
    "x.argmax()", "jnp.sin(x)", "jnp.sin(host)", "jnp.maximum(x, 0)", "jnp.where(x > 0, x, 0)",
    "jnp.clip(x, 0, 1)", "jnp.zeros(3)", "jnp.asarray(host)", "jnp.concatenate([x, x])",
    "jnp.pad(x, 1)", "jnp.dot(x, x)", "jnp.einsum('ij,j', m, x)", "jnp.cumsum(x)", "jnp.sort(x)",
    "jnp.median(x)", "jnp.linalg.norm(x)", "jnp.linalg.cholesky(m)", "jnp.linalg.solve(m, x)",
    "jnp.fft.fft(x)", "nn.relu(x)", "nn.gelu(x)", "nn.softmax(x)", "random.split(key)",
    "random.uniform(key, (8,))", "random.normal(key, (8,))", "random.randint(key, (8,), 0, 5)",
    "mlp_gradient(layers, m)",
]  # fmt: skip
STARTS = {
    "import": "import {0}",
    "import, then a first jitted result": (
        "import {0} as jx; jx.jit(lambda x: x * 2 + 1)(jx.numpy.ones(8)).block_until_ready()"
    ),
}


def names_for(library):
    """What the timed statements refer to."""
    jx = importlib.import_module(library)
    host = np.linspace(1, 2, 8, dtype=np.float32)
    x, m = jx.device_put((host, np.eye(8, dtype=np.float32)))

    def mlp_loss(layers, batch):
        for weights, bias in layers:
            batch = jx.numpy.tanh(batch @ weights + bias)
        return jx.numpy.mean((batch - 1) ** 2)

    return {
        "wait": jx.block_until_ready,
        "jnp": jx.numpy,
        "nn": jx.nn,
        "random": jx.random,
        "host": host,
        "x": x,
        "m": m,
        "key": jx.random.key(0),
        "layers": [(m, x)] * 3,
        "list_of_100": jx.device_put([host] * 100),
        "dicts_of_100": jx.device_put([{"weights": host, "bias": host}] * 50),
        "affine": jx.jit(lambda x: x * 2.0 + 1.0),
        "scale": jx.jit(lambda x, by: x * by),
        "scale_static": jx.jit(lambda x, by: x * by, static_argnums=1),
        "increment": jx.jit(lambda tree: jx.tree.map(lambda x: x + 1, tree)),
        "total": jx.jit(lambda x: x.sum()),
        "mlp_gradient": jx.grad(mlp_loss),
    }


def one_round(statement, names):
    """Microseconds for a statement, in about a millisecond of repeats."""
    timer = timeit.Timer(statement, globals=names)
    count = 1 + int(1e-3 / min(timer.repeat(4, 1)))
    seconds = min(timer.repeat(3, count))
    names["wait"](eval(statement, names))  # or queued work would slow the other library's round
    return seconds / count * 1e6


def statement_times(statements, rounds):
    """Microseconds for each statement in each library."""
    spaces = list(map(names_for, LIBRARIES))
    times = [[[one_round(s, names) for names in spaces] for s in statements] for _ in range(rounds)]
    return [(s, *least) for s, least in zip(statements, np.min(times, axis=0))]


def start_times(rounds):
    """Milliseconds in a new process. The first round fills the caches of bytecode and kernels."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "FUNCTRACE_CACHE_DIR": folder}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def once(code):
            clock = "time.perf_counter()"
            timed = f"import time; start = {clock}; {code}; print({clock} - start)"
            return 1e3 * float(
                subprocess.check_output([sys.executable, "-c", timed], env=environment)
            )

        for name, code in STARTS.items():
            times = [[once(code.format(lib)) for lib in LIBRARIES] for _ in range(2 + rounds // 8)]
            yield name, *map(min, zip(*times[1:]))


def report(title, rows):
    print(f"\n{title:40}{LIBRARIES[0]:>10}{LIBRARIES[1]:>10}{'speed-up':>10}")
    ratios = []
    for name, ours, theirs in rows:
        ratios.append(theirs / ours)
        print(f"{name:40}{ours:10.1f}{theirs:10.1f}{ratios[-1]:10.2f}", flush=True)
    print(f"{'geometric mean':60}{statistics.geometric_mean(ratios):10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["calls", "eager", "start"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.only in (None, "calls"):
        report("Jitted calls, microseconds", statement_times(CALLS, options.rounds))
    if options.only in (None, "eager"):
        report("Eager operations, microseconds", statement_times(EAGER, options.rounds))
    if options.only in (None, "start"):
        report("A new process, milliseconds", start_times(options.rounds))


if __name__ == "__main__":
    main()

"""Time functrace's back ends on the same programs, in full float32.

    python benchmarks/backends.py --devices wgpu,cuda,cpu
    python benchmarks/backends.py --devices wgpu,cpu --small --only saxpy,matmul_1024

Ratios are the first device's speed over each other's. A row whose results differ gets none. Each
program compiles in a process of its own, `--jobs` at a time, and they are timed one by one.
"""

import argparse
import collections
import multiprocessing
import statistics
import time
from unittest import mock

import numpy as np
import workloads
from workloads import Inputs

import functrace as ft
import functrace.numpy as jnp

TOLERANCE = 5e-3
ROUNDS = 3
LONG_CALL = 0.2  # in seconds; such a call is timed once, after the first


def _large(gpu):
    """512 MiB, or 2 MiB."""
    return np.tile(Inputs().normal(512, 1024), (256 if gpu else 1, 1))


def _product(size):
    return lambda jx, gpu: (jnp.matmul, tuple(Inputs().normal(2, size, size)))


def _loop(step, count, *shape):
    run = lambda x: ft.lax.fori_loop(0, count, lambda _, y: step(y), x)
    return lambda jx, gpu: (run, (Inputs().normal(*shape, scale=0.1),))


def _smoothed(x):
    return (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 0) + jnp.roll(x, 1, 1) + jnp.roll(x, -1, 1)) / 4


GROUPS = {
    "memory": {
        "saxpy": lambda jx, gpu: (lambda x, y: 2 * x + y, (_large(gpu), _large(gpu))),
        "softmax": lambda jx, gpu: (ft.nn.softmax, (_large(gpu),)),
        "sum": lambda jx, gpu: (lambda x: (x * x).sum(), (_large(gpu),)),
        "transpose": lambda jx, gpu: (lambda x: x.T + 1, (_large(gpu),)),
        "compare": lambda jx, gpu: (lambda x: x > 0, (_large(gpu),)),
    },
    "products": {f"matmul_{size}": _product(size) for size in (1024, 2048, 4096)},
    "loops": {
        "diffusion_loop": _loop(_smoothed, 500, 256, 256),
        "recurrence_loop": _loop(lambda x: jnp.tanh(x @ x.T / 4), 200, 128, 128),
        **{name: x for name, x in workloads.WORKLOADS.items() if name.endswith("_loop")},
    },
    "arrays": {name: x for name, x in workloads.WORKLOADS.items() if not name.endswith("_loop")},
}
PROGRAMS = {name: x for group in GROUPS.values() for name, x in group.items()}


def in_float32(name, gpu):
    """A workload's function and arguments, with float32 wherever it asks for bfloat16."""
    with mock.patch.object(jnp, "bfloat16", jnp.float32):
        function, arguments = PROGRAMS[name](ft, gpu)
    widened = lambda x: x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    return ft.jit(function), ft.tree.map(widened, arguments)


def seconds_per_call(function, arguments, calls):
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    ft.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def sample(results):
    leaves = (np.asarray(x, np.float32).ravel() for x in ft.tree.leaves(results))
    return [x[:: max(1, x.size // 4099)].copy() for x in leaves]


def prepared(name, options):
    function, arguments = in_float32(name, not options.small)
    placed = [ft.device_put(arguments, device) for device in options.devices]
    first, *others = (sample(function(*own)) for own in placed)
    for own in others:
        gaps = (np.linalg.norm(x - y) / (np.linalg.norm(y) + 1e-12) for x, y in zip(first, own))
        assert (gap := max(gaps)) < TOLERANCE, f"the results differ by {gap:.1e}"
    return function, placed


def least_seconds(function, arguments, seconds):
    if (once := seconds_per_call(function, arguments, 1)) > LONG_CALL:
        return once
    once = min(once, seconds_per_call(function, arguments, 2))  # which finds room for two results
    calls = int(seconds / ROUNDS / min(once, seconds_per_call(function, arguments, 1)))
    rounds = (seconds_per_call(function, arguments, calls) for _ in range(ROUNDS * (calls > 1)))
    return min([once, *rounds])


def measure(name, options, together, timing, rows):
    """Puts (name, the seconds on each device or an error's text)."""
    try:
        function, placed = prepared(name, options)
    except Exception as error:
        rows.put((name, f"{type(error).__name__}: {error}"[:400]))
        placed = []
    together.wait()
    with timing:
        if placed:
            rows.put((name, [least_seconds(function, own, options.seconds) for own in placed]))
    together.wait()  # a process that exits holds up the driver, and so would spoil others' times


def measured(names, options):
    context = multiprocessing.get_context("spawn")
    for start in range(0, len(names), options.jobs):
        some = names[start : start + options.jobs]
        shared = context.Barrier(len(some)), context.Lock(), (rows := context.Queue())
        jobs = [
            context.Process(target=measure, args=(x, options, *shared), daemon=True) for x in some
        ]
        for job in jobs:
            job.start()
        for _ in some:
            yield rows.get(timeout=options.patience)
        for job in jobs:
            job.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    listed = lambda text: text.split(",")
    parser.add_argument("--devices", type=listed, default=["wgpu", "cuda"])
    parser.add_argument("--only", type=listed, default=list(GROUPS), help="programs or groups")
    parser.add_argument("--small", action="store_true", help="use sizes that suit a CPU")
    parser.add_argument("--seconds", type=float, default=0.2, help="to time one program for")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for a row")
    options, ratios = parser.parse_args(), collections.defaultdict(list)
    names = [name for chosen in options.only for name in GROUPS.get(chosen, [chosen])]
    first, *others = options.devices
    heads = [f"{x}, µs" for x in options.devices] + [f"to {x}" for x in others]
    print(f"{'':20}", *(f"{head:>12}" for head in heads))
    for name, times in measured(names, options):
        if isinstance(times, str):
            print(f"{name:20} {times}", flush=True)
            continue
        ratios[next(group for group in GROUPS if name in GROUPS[group])].append(
            own := [x / times[0] for x in times[1:]]
        )
        cells = [f"{1e6 * x:12,.1f}" for x in times] + [f"{x:12.2f}" for x in own]
        print(f"{name:20}", *cells, flush=True)
    for group, rows in ratios.items():
        means = (f"{statistics.geometric_mean(x):.2f} of {to}" for to, x in zip(others, zip(*rows)))
        print(f"{group}, {len(rows)} programs: {first} has", " and ".join(means))


if __name__ == "__main__":
    main()

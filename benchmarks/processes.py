"""How data-parallel training scales: one-thread CPU processes, each with a batch of a fixed size.

It times the step of examples/data_parallel.py. Efficiency is one process's time over that of many.
"""

import argparse
import importlib
import os
import pathlib
import shutil
import subprocess
import sys
import time

import functrace as ft

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"
WARM_UP_STEPS = 2


def time_steps(steps, batch):
    """As one process of a job: print the mean time of a step, and that of its message alone."""
    ft.distributed.initialize()
    sys.path.insert(0, str(EXAMPLES))
    example = importlib.import_module("data_parallel")
    shard = example.read_shard([], ft.process_index(), ft.process_count())
    (alphabet_size, tokens), optimizer = example.tokenize(shard), example.model.make_optimizer(1000)
    step = example.make_step(optimizer, batch)
    run = example.starting_point(alphabet_size, optimizer)
    average = ft.jit(lambda params: ft.lax.pmean(params, "processes"))

    def mean_time(advance, value):
        for _ in range(WARM_UP_STEPS):
            value = advance(value)
        start = time.perf_counter()
        for _ in range(steps):
            value = advance(value)
        return float(ft.lax.pmax((time.perf_counter() - start) / steps, "processes"))

    times = mean_time(lambda run: step(run, tokens)[0], run), mean_time(average, run["params"])
    if ft.process_index() == 0:
        print(*times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4, 8], help="besides 1")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=32, help="for each process")
    parser.add_argument("--member", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        return time_steps(options.steps, options.batch)
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    environment = os.environ | {"FUNCTRACE_DEVICE": "cpu", "FUNCTRACE_NUM_THREADS": "1"}
    print("| Processes | Step, ms | pmean alone, ms | Sequences a second | Efficiency |")
    print("|---:|---:|---:|---:|---:|")
    alone = None
    for count in [1, *options.processes]:
        command = [launcher, "-n", str(count), sys.executable, __file__, "--member", *sys.argv[1:]]
        step, message = map(float, subprocess.check_output(command, env=environment).split()[-2:])
        alone, rate = alone or step, count * options.batch / step
        times = f"{step * 1e3:.1f} | {message * 1e3:.1f}"
        print(f"| {count} | {times} | {rate:.0f} | {alone / step:.0%} |", flush=True)


if __name__ == "__main__":
    main()

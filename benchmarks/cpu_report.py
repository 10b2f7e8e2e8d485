"""The table and chart of docs/performance.md, from runs of `compare.py --json` on this machine.

    python benchmarks/cpu_report.py run1.json run2.json run3.json --chart docs/cpu-speed.svg

Times and ratios are medians over the runs. It measures the rest itself, each in a fresh process:

floor: the longer of two times, that to move the arguments and results at the speed of a copy of
    their size, and that to do the compiled program's operations at the best speed of a product.
memory: how much the resident set grows from before the first call to its peak over three calls.
warm: the first call in a new process, with the disk cache that an earlier process left.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from compare import EVERYTHING, TOLERANCE, JaxLike, speedup, summarise
from matplotlib.figure import Figure

NAMES = {"jax": "JAX", "torch": "torch.compile", "torch-eager": "eager PyTorch"}


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def start(name, workload, cache):
    """The seconds of the first call, and the growth of memory."""
    os.environ["FUNCTRACE_CACHE_DIR"] = cache
    library = JaxLike(name, "cpu")
    function, args = library.prepare(EVERYTHING[workload])
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, began = resident("VmRSS"), time.perf_counter()
    library.wait(function(*args))
    seconds = time.perf_counter() - began
    for _ in range(2):
        library.wait(function(*args))
    return seconds, resident("VmHWM") - before


def floors(names):
    library = JaxLike("functrace", "cpu")
    ft, found = library.jx, {}
    best = lambda f, *args: min(timeit.repeat(lambda: f(*args), number=3, repeat=40)) / 3
    square = np.ones((768, 768), np.float32)
    ours = best(ft.jit(lambda x: x @ x), ft.device_put(square))
    peak = 2 * 768**3 / min(ours, best(np.matmul, square, square))
    for name in names:
        function, args = library.prepare(EVERYTHING[name])
        size = sum(x.nbytes for x in ft.tree.leaves((args, function(*args))))
        copy = best(ft.jit(lambda x: x + 1), ft.numpy.ones(size // 8))
        found[name] = max(copy, function.lower(*args).compile().cost_analysis()["flops"] / peak)
    return found, peak


def median_rows(runs):
    median = lambda name, lib, key: statistics.median(run[name][lib][key] for run in runs)
    return {
        name: {lib: {key: median(name, lib, key) for key in cell} for lib, cell in row.items()}
        for name, row in runs[0].items()
    }


def line(name, row, ratio, floor):
    ours, peer = row["functrace"], min(set(row) - {"functrace"}, key=lambda k: row[k]["seconds"])
    with tempfile.TemporaryDirectory() as cache:
        memory = [in_fresh_process(start, lib, name, cache)[1] for lib in ("functrace", "jax")]
        warm, _ = in_fresh_process(start, "functrace", name, cache)
    microseconds = lambda cell: f"{cell['seconds'] * 1e6:,.{int(cell['seconds'] < 1e-4)}f}"
    cells = [name, microseconds(ours), f"{microseconds(row[peer])} ({NAMES[peer]})"]
    cells += [f"{ratio:.2f}", f"{floor / ours['seconds']:.0%}"]
    cells += [f"{ours['first_call']:.2f} / {warm:.2f} / {row['jax']['first_call']:.2f}"]
    return f"| {' | '.join(cells)} | {memory[0] >> 20} / {memory[1] >> 20} |"


def chart(ratios, path):
    figure = Figure(figsize=(7, 0.27 * len(ratios) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlabel="times the speed of the fastest peer")
    axes.set_xlim(0.7 * min(1, *ratios.values()), 1.8 * max(ratios.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="k", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=Path, help="files from compare.py --json")
    parser.add_argument("--chart", help="where to save the chart")
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.runs]
    if not all(summarise(run, TOLERANCE["cpu"])["complete"] for run in runs):
        parser.error("in one of these runs a library failed, or disagreed with JAX")
    rows = median_rows(runs)
    ratios = {x: statistics.median(speedup(run[x], TOLERANCE["cpu"]) for run in runs) for x in rows}
    least, peak = in_fresh_process(floors, list(rows))
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s.")
    for run in runs:
        print(summarise(run, TOLERANCE["cpu"]))
    for name, row in rows.items():
        print(line(name, row, ratios[name], least[name]), flush=True)
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()

"""How often the GPU cost model picks a schedule within 10% of the best one that was timed.

    python benchmarks/schedules.py measure times.pickle [--candidates 12] [--only a,b]
    python benchmarks/schedules.py report times.pickle [--fit]

`measure` needs a GPU. It compiles several schedules for each kernel of the workloads and of
kernel_shapes.py, and times them on the values that the kernel meets. All must give one result.
`report` needs none. `--fit` also prints the `Rates` that fit those times best.
"""

import argparse
import copyreg
import dataclasses
import gzip
import multiprocessing
import pickle
import random
import statistics
import sys

import kernel_shapes
import numpy as np
import programs
import scipy.optimize
import wide_workloads
import workloads

import functrace as ft
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen import nvrtc
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.runtime.autotune import seconds_of
from functrace.kernels.backends.cuda.runtime.launch_order import overwritten_slots
from functrace.kernels.backends.gpu import cost_model
from functrace.kernels.backends.gpu.counts import count
from functrace.kernels.backends.gpu.search import Search
from functrace.kernels.backends.gpu.space import Choices
from functrace.kernels.ir.affine import IndexGraph
from functrace.kernels.ir.plan import Launch, all_steps, uses
from functrace.kernels.runtime.profiler import Stepper

BUILDERS = workloads.WORKLOADS | wide_workloads.WORKLOADS | programs.PROGRAMS
SWEEPS = {function.__name__: function for function in kernel_shapes.FUNCTIONS}
BRIEF_SECONDS = 4e-6  # such kernels are many and alike, so they get fewer candidates

copyreg.pickle(IndexGraph, lambda graph: (IndexGraph, ()))  # a search needs only the nodes
sys.setrecursionlimit(100_000)


def candidates_of(kernel, wanted):
    """The model's best few, and a random sample of those that it expects to be not far behind."""
    first, *others = Search(kernel, driver.limits().scheduling).ranking()
    wanted = wanted // 3 if first.estimate.seconds < BRIEF_SECONDS else wanted
    others = [x for x in others if x.rank < (1.2, 3 * first.rank[1])]
    best, rest = others[: wanted // 3], others[wanted // 3 :]
    return [first, *best, *random.Random(0).sample(rest, min(len(rest), wanted - 1 - len(best)))]


class Trials(Stepper):
    def __init__(self, plan, wanted, seen):
        super().__init__(plan, CUDA)
        self.waiting, self.records = {}, []
        for step in all_steps(plan.steps):
            if isinstance(step, Launch) and step.kernel.text not in seen:
                seen.add(step.kernel.text)
                hazards = Hazards(frozenset(overwritten_slots(step)))
                self.waiting[id(step)] = [
                    (x, nvrtc.Function(step.kernel, x.schedule, hazards, 1))
                    for x in candidates_of(step.kernel, wanted)
                ]
        nvrtc.compile_functions([f for pairs in self.waiting.values() for _, f in pairs])
        for step in all_steps(plan.steps):
            self._compiled(step)
        # The whole plan need not be timed.
        self.backend = dataclasses.replace(self.backend, compile=lambda plan: None)

    def _time(self, code, buffers, restore, *_):
        restore()
        if code:
            code.run(list(map(self._address, buffers)))
        return 0.0

    def _queued_time(self, step, buffers, restore):
        return self._time(*self._compiled(step), restore)

    def _difference(self, step, expected):
        """The largest relative error among the results. A partial sum's rows count together."""
        xp, results = CUDA.xp, []
        for buffer, (dtype, _, written) in zip(step.buffers, step.kernel.slots):
            if written:
                x = self._contents(buffer)
                if dtype.name == "bfloat16":
                    x, dtype = x.view("uint16").astype("uint32") << 16, np.float32
                results.append(xp.nan_to_num(x.view(dtype).astype("float32"), False, 0, 0, 0))
        if not expected:
            expected += results
        errors = [abs(x - y).max() / (abs(y).max() + 1e-30) for x, y in zip(results, expected)]
        if step.kernel.chunks:
            rows = lambda x: (
                x.reshape(step.kernel.chunks, -1) if x.size % step.kernel.chunks == 0 else x
            )
            for k, (x, y) in enumerate(zip(map(rows, results), map(rows, expected))):
                summed = abs(x.sum(0) - y.sum(0)).max() / (abs(y).sum(0).max() + 1e-30)
                errors[k] = min(
                    errors[k],
                    summed,
                    abs(x.max(0) - y.max(0)).max(),
                    abs(x.min(0) - y.min(0)).max(),
                )
        return max(map(float, errors))

    def _measure_step(self, step):
        if pairs := self.waiting.pop(id(step), None):
            restore = self._snapshot(buffer for buffer, written in uses(step) if written)
            addresses, expected, trials = list(map(self._address, step.buffers)), [], []
            for candidate, function in pairs:
                function.call(1, addresses).run()
                error = self._difference(step, expected)
                seconds = seconds_of(function, addresses, candidate.estimate.seconds)
                trials.append(
                    (
                        candidate.choices._asdict(),
                        seconds,
                        error,
                        *driver.resources(function.handle),
                    )
                )
                restore()
            self.records.append((step.kernel, trials))
        super()._measure_step(step)


def measure(name, wanted, lock):
    ft.config.update("default_matmul_precision", "tensorfloat32")
    ft.config.update("num_threads", 4)
    if name in SWEEPS:
        calls = [(SWEEPS[name], [type]) for type in kernel_shapes.cases(SWEEPS[name])]
    else:
        calls = [BUILDERS[name](ft, True)]
    seen, prepared, records = set(), [], []
    for function, arguments in calls:
        compiled = ft.jit(lambda *x, f=function: f(*x)).lower(*arguments).compile(device="cuda")
        leaves = ft.tree.leaves(arguments)
        if name in SWEEPS:
            leaves = [workloads.Inputs().normal(*x.shape).astype(x.dtype) for x in leaves]
        prepared.append((Trials(compiled.executable.plan, wanted, seen), compiled, leaves))
    CUDA.synchronize()  # starts the device, without holding up the others
    with lock:
        for trials, compiled, leaves in prepared:
            trials.measure(compiled.inputs_for(leaves))
            records += trials.records
        CUDA.synchronize()
    return name, driver.limits().scheduling, records


class Timed:
    """A kernel's timed schedules, with what today's model counts in each."""

    def __init__(self, name, limits, kernel, trials):
        self.name, self.limits, self.search = name, limits, Search(kernel, limits)
        self.schedules, self.counts, self.seconds, self.registers = [], [], [], []
        self.error = max(trial[2] for trial in trials)
        for choices, seconds, _, registers, _ in trials:
            if candidate := self.search.candidate(Choices(**choices)):
                summary, schedule = self.search.spaces[choices["depth"]].summary, candidate.schedule
                counts = count(summary, schedule, limits)
                self.counts.append(
                    (counts, schedule, summary.bytes, candidate.estimate.shared_bytes)
                )
                self.seconds.append(seconds)
                self.registers.append(registers)

    def estimates(self, rates):
        return np.array([cost_model.seconds(*x, self.limits, rates) for x in self.counts])


def read(path):
    kernels = []
    with gzip.open(path) as file:
        while file.peek(1):
            name, limits, records = pickle.load(file)
            kernels += [Timed(name, limits, *record) for record in records]
    return [kernel for kernel in kernels if kernel.seconds]


def fit(kernels):
    """Errors that change the order of one kernel's schedules count most."""

    def residuals(logs):
        rates, parts = cost_model.Rates(*np.exp(logs)), [0.3 * (logs - start)]
        for kernel in kernels:
            errors = np.log(kernel.estimates(rates) / kernel.seconds)
            weights = min(kernel.seconds) / np.array(kernel.seconds)
            parts.append(weights * (errors - 0.7 * np.average(errors, weights=weights)))
        return np.concatenate(parts)

    start = np.log(cost_model.RATES)
    found = scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=12)
    return cost_model.Rates(*(float(f"{x:.3g}") for x in np.exp(found.x)))


def report(kernels, rates):
    picked = [kernel.seconds[kernel.estimates(rates).argmin()] for kernel in kernels]
    losses = [seconds / min(kernel.seconds) for seconds, kernel in zip(picked, kernels)]
    errors = [
        abs(np.log(x)) for kernel in kernels for x in kernel.estimates(rates) / kernel.seconds
    ]
    print(
        f"{len(kernels)} kernels, {len(errors)} schedules: {np.mean(np.array(losses) <= 1.1):.0%} "
        f"within 10% of the best; {statistics.geometric_mean(losses):.3f} of its time on average, "
        f"{sum(picked) / sum(min(kernel.seconds) for kernel in kernels):.3f} in all; "
        f"median error of an estimate {np.expm1(statistics.median(errors)):.0%}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "report"])
    parser.add_argument("path")
    parser.add_argument("--only", default=",".join([*BUILDERS, *SWEEPS]))
    parser.add_argument("--candidates", type=int, default=12)
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile at once")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    if options.action == "measure":
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(options.jobs, maxtasksperchild=1) as pool:
            lock = manager.Lock()

            def save(result):
                with gzip.open(options.path, "ab") as file:
                    pickle.dump(result, file)

            names = options.only.split(",")
            for name in names:
                failed = lambda error, name=name: print(
                    name, "failed:", repr(error)[:500], flush=True
                )
                pool.apply_async(measure, (name, options.candidates, lock), {}, save, failed)
            pool.close()
            pool.join()
    kernels = read(options.path)
    for kernel in kernels:
        if kernel.error > 0.02:
            print(f"{kernel.name}: the schedules of a kernel differ by {kernel.error:.2g}")
    report(kernels, cost_model.RATES)
    if options.fit:
        print(rates := fit(kernels))
        report(kernels, rates)


if __name__ == "__main__":
    main()

"""A training loop on the GPU: results feed back, and each step brings a new NumPy batch.

    python benchmarks/training.py

Addresses change at every step, so this also counts the graphs that functrace builds.
"""

import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import workloads
from compare import JaxLike

STEPS = 200


def train(name):
    library = JaxLike(name, "cuda")
    driver = importlib.import_module("functrace.kernels.backends.cuda.driver")  # after the settings
    step, (*state, x, y) = library.prepare(workloads.mlp_step)
    batches = [[np.roll(np.asarray(part), k, 0) for part in (x, y)] for k in range(8)]
    sources = {"NumPy": batches, "device": library.jx.device_put(batches)}
    losses = []  # kept, so that no address of one comes back
    for place, data in sources.items():
        for stage in "first", "next":
            with mock.patch.object(driver, "Executable", wraps=driver.Executable) as built:
                start = time.perf_counter()
                for number in range(STEPS):
                    loss, state = step(*state, *data[number % len(data)])
                    losses.append(loss)
                library.wait(state)
            each = (time.perf_counter() - start) / STEPS * 1e6
            graphs = f", {built.call_count} graphs built" * (name == "functrace")
            print(f"{name}, {place} batches, {stage} {STEPS} steps: {each:.0f} us a step{graphs}")


if __name__ == "__main__":
    for name in ("functrace", "jax"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(train, name).result()

"""Runs the tests of every kind of CUDA kernel under NVIDIA's compute-sanitizer.

    python -m tests.sanitizer memcheck|racecheck [pytest's arguments]

A faulty kernel runs first, as a tool that sees nothing would pass everything.
"""

import math
import os
import pathlib
import re
import subprocess
import sys

import functrace as ft
import functrace.numpy as jnp
from functrace.core.devices import CUDA
from functrace.core.types import ceil_div
from functrace.kernels import memory
from functrace.kernels.cuda import driver
from functrace.runtime import LaunchConfig, custom_kernel

FILES = ["test_cuda", "test_cuda_tiled", "test_cuda_matrices", "test_custom_kernel"]
# The first three take too long, and the last needs CuPy's pool.
LEFT_OUT = ["two_to_the_31", "16384_tokens", "fits_its_decays", "out_of_memory"]
# Told to skip NVIDIA's kernels, racecheck crashes in some of them, under PyTorch too.
LEFT_OUT_OF_RACECHECK = ["cuBLAS", "cudnn_attention", "cudnn_convolution"]
# It takes minutes over larger arrays of these tests. Here are the most elements that it gets.
LARGEST_IN_RACECHECK = {"test_cuda_matrices": 4000, "test_sorting": 50_000}
FOUND_FAULTS = 86  # an exit status that neither Python nor pytest gives

FAULTY = """
__global__ void faulty(const float* x, float* out) {
  __shared__ float row[64];
  row[threadIdx.x] = x[threadIdx.x];
  out[threadIdx.x + 1] = row[63 - threadIdx.x];  // past the end, and with no barrier
}
"""


def expose_faults():
    """Give each array an allocation of its own size, and let the host run the loops, as the tool
    cannot follow conditional nodes."""
    CUDA.xp.cuda.set_allocator(None)
    # In whole words, as an atomic update of a narrower element swaps the word around it.
    memory.Pool.bin = lambda pool, size: memory.Bin(pool, 4 * ceil_div(max(size, 1), 4))
    limits = driver.limits()._replace(has_conditional_nodes=False)
    driver.limits = lambda: limits


def pytest_addoption(parser):
    parser.addoption("--sanitizer-tool")


def pytest_configure(config):
    expose_faults()


def suits(tool, item):
    if any(word in item.name for word in LEFT_OUT + LEFT_OUT_OF_RACECHECK * (tool == "racecheck")):
        return False
    size = math.prod(item.callspec.params.get("shape", ())) if hasattr(item, "callspec") else 1
    limits = [most for word, most in LARGEST_IN_RACECHECK.items() if word in item.nodeid]
    return tool != "racecheck" or all(size <= most for most in limits)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if suits(config.getoption("sanitizer_tool"), item)]


def pytest_runtest_logfinish():
    """After a fault, every later call in the process fails too. So have xdist start another."""
    try:
        CUDA.xp.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        os._exit(1)


def run_faulty_kernel():
    expose_faults()
    launch = LaunchConfig(1, 64)
    faulty = custom_kernel(FAULTY, name="faulty", out_shapes=lambda x: x, launch=launch)
    ft.block_until_ready(ft.jit(faulty)(jnp.ones(64)))


def our_kernels():
    """A pattern for their names. Checking NVIDIA's own would take most of the time."""
    files = pathlib.Path(driver.__file__).parent.rglob("*")
    text = "".join(path.read_text() for path in files if path.suffix in (".py", ".cu"))
    names = set(re.findall(r"(?:KERNEL\(|__global__ void )(\w+)", text))
    return f"^({'|'.join(sorted(names))}|kernel_[0-9a-f]+)$"


def main(tool, *arguments):
    sanitized = ["compute-sanitizer", "--tool", tool, "--kernel-name", f"regex={our_kernels()}"]
    sanitized += ["--error-exitcode", str(FOUND_FAULTS), "--target-processes", "all"]
    sanitized += ["--report-api-errors", "no", sys.executable]  # some tests provoke those
    control = [*sanitized, "-c", "import tests.sanitizer as s; s.run_faulty_kernel()"]
    result = subprocess.run(control, capture_output=True, text=True, check=False)
    if not re.search(r"Invalid __global__ write|Race reported", result.stdout):
        sys.exit(f"{tool} missed a planted fault:\n{result.stdout}{result.stderr}")
    print(f"{tool} found the planted fault.", flush=True)
    tests = [f"--sanitizer-tool={tool}", *(f"tests/{name}.py" for name in FILES)]
    sys.exit(subprocess.call([*sanitized, "-m", "pytest", "-p", __spec__.name, *tests, *arguments]))


if __name__ == "__main__":
    main(*sys.argv[1:])

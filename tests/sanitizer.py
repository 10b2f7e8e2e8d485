"""Runs the tests of every kind of CUDA kernel under NVIDIA's compute-sanitizer.

    python -m tests.sanitizer memcheck|racecheck [-n PROCESSES] [pytest's arguments]

A faulty kernel runs first, as a tool that sees nothing would pass everything.
"""

import argparse
import math
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.types import ceil_div
from functrace.kernels import allocator
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.device import CUDA
from functrace.runtime import LaunchConfig, custom_kernel

FILES = ["cuda/test_codegen", "cuda/test_tensor_cores", "cuda/test_linalg"]
FILES += ["cuda/test_custom_kernel", "cuda/test_overlap"]
FILES += ["gpu/test_persistent", "gpu/test_instance_loops"]
# The first three take too long, the next needs CuPy's pool, and the rest use no GPU.
LEFT_OUT = ["two_to_the_31", "16384_tokens", "fits_its_decays", "out_of_memory"]
LEFT_OUT += ["in_the_interpreter", "would_show", "a_worker"]
# Told to skip NVIDIA's kernels, racecheck crashes in some of them, under PyTorch too.
LEFT_OUT_OF_RACECHECK = ["cuBLAS", "cudnn_attention", "cudnn_convolution"]
# It takes minutes over larger arrays of these tests. Here are the most elements that it gets.
MAX_IN_RACECHECK = {"test_linalg": 4000, "test_sorting": 50_000}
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
    # In whole vectors, as a load may take all of the last one.
    whole, cuda = lambda size: 16 * ceil_div(max(size, 1), 16), CUDA.xp.cuda
    cuda.set_allocator(lambda size: cuda.MemoryPointer(cuda.Memory(whole(size)), 0))
    allocator.Pool.bin = lambda pool, size: allocator.Bin(pool, whole(size))
    limits = driver.limits()._replace(has_conditional_nodes=False)
    driver.limits = lambda: limits


def pytest_addoption(parser):
    parser.addoption("--sanitizer-tool")
    parser.addoption("--sanitizer-share", help="I/N: run every Nth test, from the Ith")


def pytest_configure(config):
    expose_faults()


def suits(tool, item):
    if any(word in item.name for word in LEFT_OUT + LEFT_OUT_OF_RACECHECK * (tool == "racecheck")):
        return False
    size = math.prod(item.callspec.params.get("shape", ())) if hasattr(item, "callspec") else 1
    limits = [most for word, most in MAX_IN_RACECHECK.items() if word in item.nodeid]
    return tool != "racecheck" or all(size <= most for most in limits)


@pytest.hookimpl(trylast=True)  # after -k, so that the shares are even
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("sanitizer_share").split("/"))
    suitable = [item for item in items if suits(config.getoption("sanitizer_tool"), item)]
    items[:] = suitable[first::step]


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
    names |= {"loop", "side_by_side"}  # whose sources are printed
    return f"^({'|'.join(sorted(names))}|kernel_[0-9a-f]+)$"


def sanitized_python(tool):
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", f"regex={our_kernels()}"]
    command += ["--error-exitcode", str(FOUND_FAULTS), "--target-processes", "all"]
    return [*command, "--report-api-errors", "no", sys.executable]  # some tests provoke those


def check_planted_fault(tool):
    control = [*sanitized_python(tool), "-c", "import tests.sanitizer as s; s.run_faulty_kernel()"]
    result = subprocess.run(control, capture_output=True, text=True, check=False)
    if not re.search(r"Invalid __global__ write|Race reported", result.stdout):
        sys.exit(f"{tool} missed a planted fault:\n{result.stdout}{result.stderr}")
    print(f"{tool} found the planted fault.", flush=True)


def run_tests(tool, processes, arguments):
    """Each process has a sanitizer of its own, as xdist's workers can hang under a shared one."""
    logs = pathlib.Path(tempfile.mkdtemp(prefix=f"functrace-{tool}-"))
    print(f"The logs are in {logs}.", flush=True)
    command = [*sanitized_python(tool), "-m", "pytest", "-p", __spec__.name, "-v", *arguments]
    command += [
        f"--sanitizer-tool={tool}",
        *(f"tests/kernels/backends/{name}.py" for name in FILES),
    ]
    runs = {}
    for index in range(processes):
        share, path = f"--sanitizer-share={index}/{processes}", logs / f"{index}.log"
        with path.open("w") as log:
            runs[path] = subprocess.Popen([*command, share], stdout=log, stderr=log)
    for path, run in runs.items():
        failed = run.wait() != 0
        lines = path.read_text().splitlines()
        print(*(lines if failed else lines[-2:]), sep="\n", flush=True)
    return all(run.returncode == 0 for run in runs.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tool", choices=["memcheck", "racecheck"])
    parser.add_argument("-n", "--processes", type=int, choices=range(1, 65), metavar="N", default=1)
    options, arguments = parser.parse_known_args()
    check_planted_fault(options.tool)
    sys.exit(0 if run_tests(options.tool, options.processes, arguments) else 1)


if __name__ == "__main__":
    main()

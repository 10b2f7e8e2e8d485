"""The most GPU memory that one call of a workload holds, arguments and results included.

    python benchmarks/memory.py gpt_step attention_grad

Each figure is the allocator's peak in a fresh process. JAX's would also count what its autotuner
tries, so its compiler's own account of the call stands beside it.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import workloads
from compare import JaxLike


def peak(name, workload):
    library = JaxLike(name, "cuda")
    function, args = library.prepare(workloads.WORKLOADS[workload])
    library.wait(function(*args))
    stats = library.jx.devices()[0].memory_stats()
    if name == "functrace":  # its pool gives nothing back unless asked, so this is the peak
        return f"{stats['bytes_reserved'] >> 20} MiB"
    plan = function.lower(*args).compile().memory_analysis()
    planned = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    return f"{stats['peak_bytes_in_use'] >> 20} MiB ({planned >> 20} planned)"


if __name__ == "__main__":
    for workload in sys.argv[1:]:
        for name in ("functrace", "jax"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(workload, name, pool.submit(peak, name, workload).result(), flush=True)

"""How data-parallel training scales over CPU processes, each with a batch of a fixed size.

It times the transformer of sharded_workloads.py on a mesh of all processes. Efficiency compares
that with independent copies: the same processes, each training by itself, all at the same time.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time


def steppers(batch):
    """As one process of a job: a step on the mesh, and a step alone. Both are compiled."""
    import jax
    import sharded_workloads

    def stepper(devices):
        size = batch * len(devices)
        step, start, shardings = sharded_workloads.prepared("transformer/data", devices, batch=size)
        step, held = jax.jit(step, donate_argnums=0), [*jax.jit(start, out_shardings=shardings)()]

        def advance():
            held[0], _ = step(*held)

        advance()
        return advance

    jax.distributed.initialize()
    return stepper(jax.devices()), stepper(jax.local_devices())


def report(together, alone, steps):
    """Print a row of the table. The two kinds take turns, so that both meet the same noise."""
    import jax

    totals = [0.0, 0.0]
    for kind, advance in [(0, together), (1, alone)] * 2:
        advance()
        jax.lax.psum(0, "processes")
        start = time.perf_counter()
        for _ in range(steps):
            advance()
        totals[kind] += float(jax.lax.pmean(time.perf_counter() - start, "processes"))
    mesh, copies = (500 * total / steps for total in totals)
    if jax.process_index() == 0:
        cells = jax.process_count(), jax.config.num_threads, f"{mesh:.1f}", f"{copies:.1f}"
        print("|", " | ".join(map(str, cells)), f"| {copies / mesh:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=16, help="for each process")
    parser.add_argument("--member", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        return report(*steppers(options.batch), options.steps)
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    print("| Processes | Threads each | On a mesh, ms | As copies, ms | Efficiency |")
    print("|---:|---:|---:|---:|---:|", flush=True)
    for count in options.processes:
        member = [sys.executable, "-m", "functrace", __file__, "--member", *sys.argv[1:]]
        environment = os.environ | {"FUNCTRACE_DEVICE": "cpu"}
        subprocess.run([launcher, "-n", str(count), *member], env=environment, check=True)


if __name__ == "__main__":
    main()

"""Kill a process of the mesh example as it trains, resume on another mesh, and compare the losses
with one device's. The arguments are a launcher of two processes:

    python -m tests.distributed.kill_and_resume mpiexec -n 2
    python -m tests.distributed.kill_and_resume tests/distributed/two_hosts.sh

Each process has a host name of its own for NCCL, which then lets both use one GPU.
"""

import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time

from tests.support.processes import ROOT

# Each process notes its ID, under its rank.
AS_A_HOST = 'echo $$ > "$0/${PMI_RANK:-$PMIX_RANK}"; export NCCL_HOSTID=host$$; exec "$@"'
ENVIRONMENT = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
STEPS, KILLED_AFTER = 8, 3


def start(launcher, checkpoint, *options):
    example = [sys.executable, ROOT / "examples" / "mesh_transformer.py", "--batch", 4, *options]
    example += ["--steps", STEPS, "--save-every", 1, "--print-every", 1, "--checkpoint", checkpoint]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = list(map(str, [*launcher, *example]))
    return subprocess.Popen(command, env=ENVIRONMENT | os.environ, text=True, **pipes)


def losses(output):
    return {int(step): float(x) for step, x in re.findall(r"step (\d+): (\S+) bits", output)}


def echoed(job, last_step=None):
    """The job's output up to that step, or else to its end. It is printed as it comes."""
    output = ""
    for line in job.stdout:
        print(line, end="", flush=True)
        output += line
        if last_step in losses(line):
            break
    return output


def check(launcher, folder):
    launcher, checkpoint = [*launcher, "sh", "-c", AS_A_HOST, folder], folder / "run"
    alone = start([], folder / "alone", "--mesh", 1, 1)
    output = echoed(first := start(launcher, checkpoint, "--mesh", 2, 1), KILLED_AFTER)
    assert KILLED_AFTER in losses(output)
    os.kill(int((folder / "1").read_text()), signal.SIGKILL)
    killed = time.monotonic()
    output += echoed(first)
    print(f"The job ended {time.monotonic() - killed:.1f} s after the kill.", flush=True)
    assert first.wait() and re.search(r"process 1 of 2 .* was killed|process rank 1 ", output)

    resumed = echoed(second := start(launcher, checkpoint, "--mesh", 1, 2, "--resume"))
    assert not second.wait() and min(losses(resumed)) > KILLED_AFTER
    found, expected = losses(output + resumed), losses(alone.communicate()[0])
    error = max(abs(x - expected[step]) for step, x in found.items())
    print(f"{len(found)} of {STEPS} losses, at most {error:.5f} bits from one device's.")
    assert STEPS in found and error < 1e-4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(sys.argv[1:], pathlib.Path(folder))

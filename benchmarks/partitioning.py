"""Partitioned training steps on functrace and on JAX: the bytes that they send, and their time.

    python benchmarks/partitioning.py bytes
    python benchmarks/partitioning.py time --only transformer/
    python benchmarks/partitioning.py project

Both run sharded_workloads.py unchanged, on CPU devices, each in a process of its own. Bytes are
those that one device sends in a step, counted alike for both: from the collectives of the compiled
program, by the algorithms that send least. It needs JAX, optax and Flax.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time

# How many times its result a device sends, among n.
FRACTIONS = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "collective-permute": lambda n: 1,
}
# A model of 1.2G weights for the projection, with 4 sequences for each group of "model" devices.
LARGE = {"layers": 24, "width": 2048, "heads": 16, "length": 2048}
PROJECTED = [
    ("data", 8),
    ("data", 64),
    ("full", 8),
    ("full", 64),
    ("tensor", 8),
    ("full+tensor", 64),
]


def group_size(line):
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        return math.prod(int(sizes[name]) for name in re.findall(r"'(\w+)'", found[2]))
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(found[1])
    return re.search(r"replica_groups=\{\{(.*?)\}", line)[1].count(",") + 1


def hlo_traffic(text):
    """The bytes that a device sends, and the number of collectives that it runs."""
    blocks = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    lines = {name: body.splitlines() for _, name, body in blocks}

    def walk(name, times):
        for line in lines[name]:
            if found := re.search(rf" = (.*?) ({'|'.join(FRACTIONS)})\(", line):
                types = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", found[1])
                counts = (math.prod(map(int, filter(None, x.split(",")))) for _, _, x in types)
                size = sum(n * int(bits or 8) // 8 for n, (_, bits, _) in zip(counts, types))
                members = None if found[2] == "collective-permute" else group_size(line)
                yield size * FRACTIONS[found[2]](members) * times, times
            passes = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for inner in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)", line):
                yield from walk(inner, times * int(passes[1]) if passes else times)

    found = list(walk(next(name for entry, name, _ in blocks if entry), 1))
    return sum(size for size, _ in found), sum(times for _, times in found)


def lowered_step(name, devices, **sizes):
    """It also gives the bytes of weights and optimizer state that a device holds."""
    import jax
    import sharded_workloads

    step, start, shardings = sharded_workloads.prepared(name, devices, **sizes)
    with_sharding = lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    arguments = jax.tree.map(with_sharding, jax.eval_shape(start), shardings)
    state = jax.tree.leaves(arguments[0])
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in state)
    return jax.jit(step).lower(*arguments), held


def traffic(lowered):
    if not hasattr(lowered, "partitioned"):
        return hlo_traffic(lowered.compile({"xla_backend_optimization_level": 0}).as_text())
    sent = lowered.partitioned.transfers
    return sum(x.bytes * x.times for x in sent), sum({x.number: x.times for x in sent}.values())


def time_step(name, devices, seconds):
    """The median time of a step, that of the first, and the third step's loss."""
    import jax
    import sharded_workloads

    step, start, shardings = sharded_workloads.prepared(name, devices)
    state, batch = jax.block_until_ready(jax.jit(start, out_shardings=shardings)())
    step, times, losses = jax.jit(step, donate_argnums=0), [], []
    while len(times) < 8 or sum(times[3:]) < seconds:
        began = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        times.append(time.perf_counter() - began)
        losses.append(float(loss))
    return statistics.median(times[3:]), times[0], losses[2]


def member(options):
    import jax
    import sharded_workloads

    for name in sharded_workloads.WORKLOADS:
        if not name.startswith(tuple(options.only)):
            continue
        if options.what == "time":
            found = time_step(name, jax.devices(), options.seconds)
        else:
            lowered, held = lowered_step(name, jax.devices())
            found = *traffic(lowered), held
        print(json.dumps([name, found]), flush=True)


def measured(options, *launcher):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "FUNCTRACE_DEVICE": "cpu"}
    environment |= {f"{x}_NUM_CPU_DEVICES": str(options.devices) for x in ("JAX", "FUNCTRACE")}
    command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--member"]
    return dict(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))


def project(options):
    """Times are the bytes over a link's rate, with no overlap and no latency."""
    import sharded_workloads

    print("| Parallelism | GPUs | Weights and AdamW, GB | Sent, GB | Collectives | Sending, ms |")
    print("|---|---:|---:|---:|---:|---:|")
    for kind, count in PROJECTED:
        batch = 4 * sharded_workloads.MESHES[kind](count)[0]
        lowered, held = lowered_step(f"transformer/{kind}", count, batch=batch, **LARGE)
        (sent, calls), seconds = traffic(lowered), 0
        for x in lowered.partitioned.transfers:
            is_in_host = count <= 8 or x.axis.name == "model"
            seconds += x.bytes * x.times / (options.link if is_in_host else options.network) / 1e9
        sizes = f"{held / 1e9:.2f} | {sent / 1e9:.2f}"
        print(f"| {kind} | {count} | {sizes} | {calls} | {seconds * 1e3:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["bytes", "time", "project"])
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of names")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each workload")
    parser.add_argument("--link", type=float, default=300, help="GB/s from a GPU, within a host")
    parser.add_argument("--network", type=float, default=40, help="GB/s from a GPU, across hosts")
    parser.add_argument("--member", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        return project(options) if options.what == "project" else member(options)
    if options.what == "project":
        return subprocess.check_call([sys.executable, "-m", "functrace", *sys.argv, "--member"])
    ours, theirs = measured(options, "-m", "functrace"), measured(options)
    if options.what == "bytes":
        print(
            "| Workload | Sent, MB | JAX | Ratio | Collectives | JAX | State, MB |\n|---|"
            + "---:|" * 6
        )
    else:
        print("| Workload | Step, ms | JAX | Speed-up | First step, s | JAX |\n|---|" + "---:|" * 5)
    for name, (a, b, c) in ours.items():
        x, y, z = theirs[name]
        if options.what == "bytes":
            sent = f"{a / 1e6:.2f} | {x / 1e6:.2f} | {a / x:.2f}"
            print(f"| {name} | {sent} | {b} | {y} | {c / 1e6:.1f} |")
        elif math.isclose(c, z, rel_tol=1e-3):
            print(f"| {name} | {a * 1e3:.1f} | {x * 1e3:.1f} | {x / a:.2f} | {b:.1f} | {y:.1f} |")
        else:
            sys.exit(f"The losses of {name} differ: {c} here, and {z} on JAX.")


if __name__ == "__main__":
    main()

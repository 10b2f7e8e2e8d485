"""Runs a sample of the suite, and the fuzzer, on 64-bit Arm under QEMU.

    python -m tests.aarch64 [--tests N] [--programs N] [--seed N] [-- PYTHON'S ARGUMENTS]

It needs Debian with `qemu-user-static`, and no privileges. The first run unpacks the
system's arm64 Python and the Arm wheels of our dependencies into build/aarch64. Emulation checks
the instructions and their results, but neither speed nor Arm's weaker ordering of memory.
"""

import argparse
import os
import pathlib
import random
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]
TEST_PACKAGES = ["pytest", "hypothesis", "mpmath", "cloudpickle"]
# What depends on the processor: the emitters, the runtime, and each operation through them.
AREAS = [
    "tests/kernels/backends/cpu",
    "tests/kernels/lowering",
    "tests/kernels/passes",
    "tests/kernels/test_edge_values.py",
    "tests/ops/test_ops.py",
    "tests/api/nn/test_attention.py",
    "tests/api/random/test_random.py",
    "tests/transforms/control_flow/test_loops_and_branches.py",
]


def unpack_python(folder):
    """apt gets a state of its own, so that the system's architectures stay as they are."""
    for name in "lists/partial", "cache/archives/partial":
        (folder / "apt" / name).mkdir(parents=True, exist_ok=True)
    (folder / "apt/status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State::Lists": folder / "apt/lists",
        "Dir::State::Status": folder / "apt/status",
        "Dir::Cache": folder / "apt/cache",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = ["--download-only", "--no-install-recommends", "python3", "libstdc++6"]
    subprocess.run([*apt, "install", "-y", *wanted], check=True)
    for package in (folder / "apt/cache/archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, folder / "root"], check=True)
    shutil.rmtree(folder / "apt")


def install_wheels(folder):
    version = (folder / "root/usr/bin/python3").resolve().name.removeprefix("python")
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--upgrade"]
    target = ["--target", folder / "site", "--python-version", version]
    platforms = [f"--platform={tag}_aarch64" for tag in tags]
    subprocess.run([*pip, *target, *platforms, *needed, *TEST_PACKAGES], check=True)


def arm_python(folder, cpu):
    """A script that acts as the interpreter, also for the processes that it starts."""
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    if not qemu:
        sys.exit("QEMU is missing: apt-get install qemu-user-static")
    if not (folder / "ready").exists():
        unpack_python(folder)
        install_wheels(folder)
        (folder / "ready").touch()
    root, script = folder / "root", folder / "python"
    command = [qemu, "-cpu", cpu, "-L", root, "-0", script, root / "usr/bin/python3"]
    home = f"PYTHONHOME={shlex.quote(str(root / 'usr'))}"
    script.write_text(f'#!/bin/sh\n{home} exec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """As a plugin: keep a sample, drawn evenly from the files."""
    files = {}
    for item in items:
        if not item.get_closest_marker("skip"):
            files.setdefault(item.path, []).append(item)
    generator = random.Random(config.option.rotation)
    for each in files.values():
        generator.shuffle(each)
    rank = {item: place for each in files.values() for place, item in enumerate(each)}
    kept = set(sorted(rank, key=rank.get)[: int(os.environ["SAMPLE_SIZE"])])
    items[:] = [item for item in items if item in kept]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.aarch64", description=__doc__)
    parser.add_argument("--tests", type=int, default=100, help="how many tests to run")
    parser.add_argument("--programs", type=int, default=50, help="how many to fuzz")
    parser.add_argument("--seed", type=int, default=0, help="of both samples")
    parser.add_argument("--cpu", default="neoverse-n1", help="the processor that QEMU emulates")
    parser.add_argument("--folder", type=pathlib.Path, default=ROOT / "build/aarch64")
    parser.add_argument("arguments", nargs="*", help="run these in place of the samples")
    options = parser.parse_args()
    folder = options.folder.absolute()
    python = arm_python(folder, options.cpu)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "site")]),
        "SAMPLE_SIZE": str(options.tests),
    }
    for name in "OPENBLAS_CORETYPE", "FUNCTRACE_CPU_FEATURES":  # they describe the host
        environment.pop(name, None)
    tests = ["-m", "pytest", "-q", "-p", "tests.aarch64", f"--rotation={options.seed}", *AREAS]
    fuzzer = ["-m", "tests.fuzz", f"--count={options.programs}", f"--seed={options.seed}"]
    samples = [tests] * bool(options.tests) + [fuzzer] * bool(options.programs)
    commands = [options.arguments] if options.arguments else samples
    return max(
        subprocess.call([python, *each], env=environment, cwd=ROOT) != 0 for each in commands
    )


if __name__ == "__main__":
    sys.exit(int(main()))

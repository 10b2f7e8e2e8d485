"""The cores and memory that functrace takes, under the limits of containers and shells."""

import os
import sys

import pytest

from functrace.core import resources
from functrace.kernels.allocator import Pool
from tests.support.processes import run_python

MIB = 1 << 20
CONTAINERS = {
    "version 2": (
        "0::/pod/job\n",
        {
            "pod/cpu.max": "250000 100000",
            "pod/memory.max": MIB,
            "pod/job/cpu.max": "max 100000",
            "pod/job/memory.max": "max",
        },
    ),
    "version 1, mounted at its own group": (
        "4:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n0::/\n",
        {
            "cpu/cpu.cfs_quota_us": 125000,
            "cpu/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": MIB,
        },
    ),
}


@pytest.mark.skipif(os.name != "posix", reason="needs sysconf")
@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_limits_of_a_container_count(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(resources, "_MEMBERSHIP", str(tmp_path / "groups"))
    monkeypatch.setattr(resources, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(resources, "allowed_cores", lambda: set(range(64)))
    assert resources.usable_cores() == 64 and resources.usable_memory() > MIB
    groups, files = CONTAINERS[kind]
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert (resources.usable_cores(), resources.usable_memory()) == (3, MIB)


def test_idle_memory_stays_within_twice_the_most_in_use():
    allocated = []
    pool = Pool(lambda size: (allocated.append(size), None), 1 << 40, spare=MIB)
    for size in range(10 * MIB, 128 * MIB, 3 * MIB):
        pool.bin(size).lease()
        assert pool.idle_bytes <= 2 * pool.bin(size).size
    for _ in range(3):  # a steady loop comes to allocate nothing
        allocated.clear()
        results = [pool.bin(size * MIB).lease() for size in (50, 70, 70)]
        pool.bin(200 * MIB).lease()
        del results
    assert not allocated


LIMITED = """
import resource, numpy, functrace as ft
ft.config.update("device", "cpu")
x, make = ft.numpy.ones(1), ft.jit(lambda x, n: x.repeat(n << 18), static_argnums=1)
compiled = [make.lower(x, n).compile() for n in (1, 30, 40)]
compiled[0](x)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20),) * 2)
assert all(function(x)[-1] == 1 for function in compiled)
numpy.empty(80 << 20, "u1")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
def test_dropped_results_leave_room_under_an_address_space_limit():
    result = run_python("-c", LIMITED)
    assert (result.returncode, result.stderr) == (0, "")

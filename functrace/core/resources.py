"""The cores and memory that this process may use, which in a container are not the host's."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

if sys.platform != "win32":
    import resource

_MEMBERSHIP, _CGROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"


def _text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our control group and each above it, in either version."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [controller if controllers else "", *filter(None, path.split("/"))]
            # A container may see its own group at the root, and nothing at the stated path.
            for depth in range(len(parts)):
                folder = os.path.join(_CGROUPS, *parts[: depth + 1])
                words = " ".join(_text(os.path.join(folder, name)) for name in names).split()
                yield [int(word) for word in words if word.isdigit()]  # none is "max" or -1


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def processor_quota() -> float:
    """How many cores' worth of time the process's control groups allow."""
    pairs = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


def usable_cores() -> int:
    return math.ceil(min(len(allowed_cores()), processor_quota()))


def is_crowded() -> bool:
    """Whether well more threads could run now than the machine has cores. Only Linux tells."""
    fields = _text("/proc/loadavg").split()
    return len(fields) > 3 and int(fields[3].split("/")[0]) > 1.25 * (os.cpu_count() or 1) + 1


def usable_memory() -> int:
    """The bytes of physical memory, or what the process's control groups allow."""
    if not hasattr(os, "sysconf"):
        return 16 << 30
    groups = _limits("memory", "memory.max", "memory.high", "memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for limits in groups for limit in limits)])


def free_address_space() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` still allow. Either may change at any time."""
    if sys.platform == "win32" or sys.is_finalizing():  # by then, `open` may be gone
        return math.inf
    left = math.inf
    for kind, field in (resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _text("/proc/self/statm").split()
            left = min(left, limit - (int(pages[field]) * resource.getpagesize() if pages else 0))
    return left

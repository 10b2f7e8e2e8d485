"""Timing a function whose work may be queued on a device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from functrace._placement import block_until_ready
from functrace.core.errors import located

_MIN_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """Times in seconds. `first_call` includes tracing and compiling.

    `median`, `best` and `worst` are those of `calls` later calls, each awaited by itself. `queued`
    is the time per call when they are made back to back and awaited once, as in a training loop.
    """

    first_call: float
    median: float
    best: float
    worst: float
    queued: float
    calls: int

    def __str__(self) -> str:
        first, median, best, queued = map(
            _duration, (self.first_call, self.median, self.best, self.queued)
        )
        later = f"median {median}, best {best}, queued {queued}"
        return f"first call {first}; then {later} ({self.calls} calls)"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def benchmark(
    fun: Callable[..., Any], /, *args: Any, seconds: float = 0.2, **kwargs: Any
) -> Timing:
    """Time `fun(*args, **kwargs)` for about `seconds`, waiting for its results each time.

    `fun` is timed as it is: apply `jit` yourself. A NumPy argument's transfer is part of each call,
    so use `device_put` to leave it out.
    """
    if not seconds >= 0:
        raise ValueError(located(f"benchmark needs seconds >= 0, not {seconds}."))

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            fun(*args, **kwargs)
        block_until_ready(fun(*args, **kwargs))
        return (time.perf_counter() - start) / count

    block_until_ready((args, kwargs))
    first = timed(1)
    times: list[float] = []
    end = time.perf_counter() + seconds / 2
    while len(times) < _MIN_CALLS or time.perf_counter() < end:
        times.append(timed(1))
    median, count = statistics.median(times), len(times)
    return Timing(first, median, min(times), max(times), timed(count), count)

"""Check random programs against eager code, and print each failure as a short script."""

import argparse
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import time
import traceback

import functrace as ft
from tests.fuzz.checks import check_compiled, check_derivatives
from tests.fuzz.generator import draw
from tests.fuzz.sharded import check_sharded
from tests.fuzz.shrinking import shrink
from tests.fuzz.sizes import check_generic, report_on_sizes
from tests.support.backends import EMITTERS

_SECONDS_OF_A_HANG = 400
_CHECKS = {"derivatives": check_derivatives, "sharded": check_sharded, "mesh": check_sharded}
_CHECKS |= {f"generic{other}": check_generic for other in ("", "-cuda", "-wgpu", "-simulated")}
_SIZES = {"sizes": "cpu"} | {f"sizes-{device}": device for device in ("cuda", "wgpu", "simulated")}


def _problem(check, listing):
    try:
        return check(listing)
    except Exception as error:
        return f"{type(error).__name__} raised:\n{traceback.format_exc(-4)}"


def report(seed, emitter, most_trials=200):
    """What is wrong with the program of this seed, with a short script that shows it; or None."""
    if emitter in _SIZES:
        return report_on_sizes(seed, _SIZES[emitter])
    smooth = emitter == "derivatives"
    check = _CHECKS.get(emitter, check_compiled)
    problem = functools.partial(_problem, functools.partial(check, emitter=emitter, seed=seed))
    listing = draw(seed, smooth, divisible=check is check_sharded)
    if not (first := problem(listing)):
        return None
    same_kind = lambda other: (problem(other) or "").startswith(first.split()[0])
    listing = shrink(listing, same_kind, most_trials)
    return f"# seed {seed}, {emitter}: {problem(listing) or first}\n{listing}\n"


def _work(options, deadline, cursor, passed, failed):
    faulthandler.enable()
    with ft.config.override("device", "cpu"):
        ft.jit(lambda x: x + 1)(0)  # loads the runtime; what follows would only crowd the cache
    ft.config.update("cache_dir", None)
    while cursor.value < options.seed + options.count and time.time() < deadline:
        faulthandler.dump_traceback_later(_SECONDS_OF_A_HANG, exit=True)
        text = report(cursor.value, options.emitter, options.shrink)
        if text:
            print(text, flush=True)
        (failed if text else passed).value += 1
        cursor.value += options.jobs


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many programs to check")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument(
        "--emitter", choices=[*EMITTERS, "simulated", *_CHECKS, *_SIZES], default="simd"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="when to stop early")
    parser.add_argument("--shrink", type=int, default=200, help="the most trials for one failure")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    deadline, running = time.time() + options.seconds, {}

    def start(counters):
        process = context.Process(target=_work, args=(options, deadline, *counters), daemon=True)
        process.start()
        running[process.sentinel] = process, counters

    jobs = [
        [context.RawValue("q", first) for first in (options.seed + job, 0, 0)]
        for job in range(options.jobs)
    ]
    for counters in jobs:
        start(counters)
    while running:
        process, counters = running.pop(multiprocessing.connection.wait(list(running))[0])
        process.join()
        if process.exitcode:  # a crash or a hang costs one program
            cursor, _, failed = counters
            print(f"# seed {cursor.value}: the process ended with {process.exitcode}\n", flush=True)
            failed.value, cursor.value = failed.value + 1, cursor.value + options.jobs
            start(counters)
    passes, failures = (sum(counters[n].value for counters in jobs) for n in (1, 2))
    print(f"{options.emitter}: {passes + failures} programs, {failures} failed")
    return bool(failures)

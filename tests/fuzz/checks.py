"""The checks of one listing. Each returns what is wrong, or None."""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import random
import sys
from unittest import mock

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace.core.array import ConcreteArray
from functrace.core.devices import device_named
from functrace.core.tracing import interpret, trace_closed
from functrace.kernels.backend import backend_for
from functrace.kernels.backends.cpu.simd import loops, outlining
from functrace.kernels.backends.cuda.runtime import functions
from functrace.kernels.backends.gpu import persistent
from functrace.kernels.backends.gpu.search import best_schedule
from functrace.kernels.backends.wgpu.runtime import translation
from functrace.kernels.fusion import splitting
from functrace.kernels.passes import parallel_loops
from tests.fuzz.comparison import difference
from tests.fuzz.namespace import NAMES, PLAIN_NAMES, load
from tests.support.backends import EMITTERS
from tests.support.gpu_interpreter import random_schedule, simulating


def fenced(x, at_end):
    """A copy of a host array that begins or ends at a page which no access survives."""
    page, size = mmap.PAGESIZE, -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in 0, page + size:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        if sys.platform == "win32":
            no_access, before = 1, ctypes.byref(ctypes.c_ulong())
            protect = ctypes.windll.kernel32.VirtualProtect
            assert protect(address, ctypes.c_size_t(page), no_access, before)
        else:
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - x.nbytes) * at_end
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return ConcreteArray(copy, x.type)


def _other_costs(target, choice):
    """Any costs must give right results, and with these small arrays go the ways of large ones."""
    most_chunks = choice([0, 2, 3, 7])
    return dataclasses.replace(
        target,
        launch_cost=choice([0, 1024, 1 << 20]),
        enough_rows=choice([1, 4, 132]),
        max_row_length=choice([16, 64, 1 << 14]),
        max_instance_scalars=choice([1, 8, target.max_instance_scalars]),
        chunk_count=lambda rows, width: most_chunks * (rows > 8 and width <= 4096),
    )


@contextlib.contextmanager
def _compiling(emitter, chance):
    has_guards = chance.random() < 0.5 and emitter != "simulated"  # which checks every access
    settings = EMITTERS.get(emitter, {"device": emitter}) | {"check_memory": has_guards}
    settings |= {"deterministic": chance.random() < 0.2, "check_programs": True}
    with contextlib.ExitStack() as stack:
        if emitter == "simulated":
            stack.enter_context(simulating(chance))
        for name, value in settings.items():
            stack.enter_context(ft.config.override(name, value))
        if chance.random() < (0.7 if emitter in ("simulated", "cuda") else 0.3):
            backend = backend_for(device_named(settings["device"]))
            target = _other_costs(backend.target(), chance.choice)
            if target.kernel_seconds and chance.random() < 0.5:  # fusions are then split at random
                seconds = lambda kernel: random.Random(kernel.text).expovariate(1e3) ** 2
                target = dataclasses.replace(target, kernel_seconds=seconds, launch_seconds=1e-9)
                stack.enter_context(mock.patch.object(splitting, "_SMALL_WORK", 0))
            if emitter == "wgpu":
                stack.enter_context(mock.patch.multiple(persistent, _MIN_SAVING=0, _MAX_SHARE=1e9))
            if emitter == "cuda" and chance.random() < 0.5:  # so that steps share launches instead
                stack.enter_context(mock.patch.object(persistent, "_MAX_TRIALS", 0))
            if emitter in ("cuda", "wgpu"):
                schedule = lambda kernel, limits, in_order: (
                    best_schedule(kernel, limits, True)
                    if in_order
                    else random_schedule(kernel, limits, chance)
                )
                user = functions if emitter == "cuda" else translation
                stack.enter_context(mock.patch.object(user, "best_schedule", schedule))
            stack.enter_context(mock.patch.object(backend, "target", lambda: target))
            stack.enter_context(mock.patch.object(outlining, "_MAX_INLINED", 0))
            stack.enter_context(mock.patch.multiple(loops, _LONG_BODY=0, _MAX_REPEATED=1))
            in_parts = lambda loop, batch, *_: (2, batch.size // 3 + batch.size % 2 or 1)
            stack.enter_context(mock.patch.object(parallel_loops, "_best_part", in_parts))
        yield


@contextlib.contextmanager
def _eagerly():
    with ft.config.override("device", "cpu"), ft.disable_jit():
        yield


def _unflushed(found, expected):
    """wgpu's adapters may give zero for a subnormal number, unless it is a float16."""
    if found.dtype != expected.dtype or found.dtype.name not in ("float32", "float64", "bfloat16"):
        return found
    x, y = np.asarray(found), np.asarray(expected)
    is_flushed = (x == 0) & (y != 0) & (abs(y) < jnp.finfo(y.dtype).tiny)
    return ConcreteArray(np.where(is_flushed, y, x), found.type)


def check_compiled(listing, emitter, seed):
    """Compiled code gives what eager code does, and leaves its arguments alone."""
    chance = random.Random(seed)
    with _eagerly():
        plain, originals = load(listing, PLAIN_NAMES)
        expected = plain(*originals)
    with _compiling(emitter, chance):
        function, arguments = load(listing, NAMES)
        donated = [n for n, x in enumerate(listing.arguments) if x.passing == "donated"]
        if emitter in ("simd", "numba"):
            arguments = [fenced(x, chance.random() < 0.7) for x in arguments]
        found = ft.jit(function, donate_argnums=donated)(*arguments)
    if emitter == "wgpu":
        found = [_unflushed(*pair) for pair in zip(found, expected, strict=True)]
    for number, (x, original) in enumerate(zip(arguments, originals)):
        if number not in donated and np.asarray(x).tobytes() != np.asarray(original).tobytes():
            return f"argument {number} was overwritten"
    with ft.config.override("device", "cpu"):
        program = functools.cache(lambda: trace_closed(plain, [x.type for x in originals]))

        def primitive_by_primitive():
            traced = program()
            with ft.disable_jit():
                return interpret(traced, originals)

        return difference(found, expected, primitive_by_primitive)


def _flat(arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


@np.errstate(all="ignore")
def check_derivatives(listing, emitter, seed):
    """For a smooth listing: jvp agrees with central differences, and vjp is its transpose."""
    normal = np.random.default_rng(seed).normal
    with _eagerly():
        (function, arguments), (plain, _) = load(listing, NAMES), load(listing, PLAIN_NAMES)
        varied = [n for n, x in enumerate(arguments) if x.dtype == np.float64]
        if not varied or not any(x.dtype == "float64" for x in listing.results):
            return None

        def of_floats(function):
            def restricted(*floats):
                given = dict(enumerate(arguments)) | dict(zip(varied, floats))
                return [x for x in function(*given.values()) if x.dtype == np.float64]

            return restricted

        like = lambda arrays: [jnp.array(normal(size=x.shape), "float64") for x in arrays]
        point = [arguments[n] for n in varied]
        direction = like(point)
        results, tangents = ft.jvp(of_floats(function), point, direction)
        weights = like(results)
        cotangents = ft.vjp(of_floats(function), *point)[1](weights)
        moved = lambda step: (x + step * v for x, v in zip(point, direction))
        values = [_flat(of_floats(plain)(*moved(k * 1e-6))) for k in range(-2, 3)]

    # Only where the four slopes agree is the function smooth enough for them to be believed.
    slopes, found = np.diff(values, axis=0) / 1e-6, _flat(tangents)
    expected, spread = slopes.mean(0), np.ptp(slopes, axis=0)
    rounding = 1e-7 * (1 + abs(values[2]))
    believed = (spread < 1e-3 * abs(expected) + rounding) & np.isfinite(found)
    wrong = believed & (abs(found - expected) > 1e-5 * abs(expected) + 4 * spread + rounding)
    if wrong.any():
        return f"jvp gives {found[wrong][0]}, and differences give {expected[wrong][0]}"
    forward, backward = found * _flat(weights), _flat(cotangents) * _flat(direction)
    if abs(forward.sum() - backward.sum()) > 1e-8 * (1 + abs(forward).sum() + abs(backward).sum()):
        return f"<Jv, w> is {forward.sum()}, and <v, J'w> is {backward.sum()}"
    return None

"""From kernels to functions on the device: emit their source, and compile it with NVRTC."""

import functools
import hashlib
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from functrace.core.errors import DeviceError
from functrace.core.settings import config
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen import workers
from functrace.kernels.backends.cuda.codegen.prefetches import with_prefetches
from functrace.kernels.backends.cuda.codegen.prelude import PRELUDE, SUPPORT
from functrace.kernels.backends.cuda.codegen.printer import Hazards, print_kernel
from functrace.kernels.backends.cuda.parts import SourceLaunch
from functrace.kernels.backends.cuda.scope import per_gpu
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.backends.gpu.lower import lower
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.backends.gpu.search import best_candidate
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.runtime import disk_cache
from functrace.kernels.runtime.parallel_compile import run_in_parallel

# Starting NVRTC costs about as much as compiling this many characters of kernels.
_MIN_BATCH = 6000
_LONG_SECONDS = 25e-6  # of a kernel: see `driver.Call`
_SPILLS = re.compile(r"properties for (\w+)\n[^\n]*?(\d+) bytes spill stores")


class RejectedError(RuntimeError):
    """NVRTC could not compile a source."""


@functools.cache
def _nvrtc() -> Any:
    try:
        module = importlib.import_module("cuda.bindings.nvrtc")
        module.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        remedy = "Install functrace with its cuda12 or cuda13 extra."
        raise DeviceError(f"Compiling for CUDA needs NVRTC ({error}). {remedy}") from None
    return module


@functools.cache
def _library_path() -> str:
    _nvrtc()  # which raises if there is none
    return str(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path)


def _run_nvrtc(source: str, options: Sequence[str], output: str) -> bytes:
    """The log, a zero byte, and the output."""
    error, log, image = workers.compiled(_library_path(), source, options, output)
    if error:
        lines = (f"{number:5}  {line}" for number, line in enumerate(source.split("\n"), 1))
        heading = f"NVRTC failed with {error}:", log.decode(errors="replace")
        raise RejectedError("\n".join([*heading, *lines]))
    return log + b"\0" + image


def _log_and_image(source: str, options: Sequence[str]) -> list[bytes]:
    """Machine code for the device; or, if it is newer than NVRTC, PTX for its driver to finish."""
    nvrtc, architecture = _nvrtc(), driver.limits().architecture
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    nearest = max((number for number in known if number <= architecture), default=architecture)
    kind, output = ("sm", "CUBIN") if nearest == architecture else ("compute", "PTX")
    chosen = {option.split("=")[0] for option in options}
    defaults = {"-arch": f"{kind}_{nearest}", "--std": "c++17"}
    options = [*(f"{key}={x}" for key, x in defaults.items() if key not in chosen), *options]
    ingredients = [f"log and image of NVRTC {nvrtc.nvrtcVersion()[1:]}", *options, source]
    return disk_cache.cached(ingredients, lambda: _run_nvrtc(source, options, output)).split(
        b"\0", 1
    )


def compile_source(source: str, options: Sequence[str] = ()) -> bytes:
    return _log_and_image(source, options)[1]


class Function:
    """A kernel's source and launch geometry. See `print_kernel` for `copies`."""

    def __init__(self, kernel: Kernel, schedule: Schedule, hazards: Hazards, copies: int) -> None:
        lowered = lower(kernel, schedule, driver.limits().scheduling, bool(hazards.overwritten))
        lowered = with_prefetches(lowered, schedule, driver.limits().scheduling)
        source = print_kernel("NAME", lowered, hazards, copies)
        self.name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        self.source = source.replace("NAME", self.name, 1)
        self.blocks, self.block = schedule.blocks, schedule.block
        self.slot_count = len(kernel.slots) * copies
        is_padded = any(slot.size == ANY_SIZE for slot in kernel.slots)
        estimate = best_candidate(kernel, driver.limits().scheduling).estimate
        self.is_long = estimate.seconds > _LONG_SECONDS and not is_padded

    @property
    def handle(self) -> driver.Handle:
        return _batches[self.name].handles[self.name]

    @property
    def spilled_bytes(self) -> int:
        """What a thread stores in memory for want of registers."""
        return _batches[self.name].spills.get(self.name, 0)

    def call(self, copies: int, slots: Sequence[int]) -> driver.Call:
        geometry = (self.blocks, copies), (self.block,)
        call = driver.Call(self.handle, *geometry, 2, [0, 0, *slots], waits=True)
        call.is_long = self.is_long
        return call


class _Batch:
    """Functions that were compiled together."""

    def __init__(self, image: bytes, names: Sequence[str], log: bytes = b"") -> None:
        self.spills = {name: int(size) for name, size in _SPILLS.findall(log.decode())}
        self._load = per_gpu(lambda: dict(zip(names, driver.load_functions(image, names))))

    @property
    def handles(self) -> dict[str, driver.Handle]:
        return self._load()


# By function name, which is a hash of the source: a function is compiled and loaded once.
_batches: dict[str, _Batch] = {}


# Hand-written kernels, each compiled by itself, by `_key`.
_hand_written: dict[tuple[object, ...], _Batch] = {}


def _key(launch: SourceLaunch) -> tuple[object, ...]:
    return launch.source, launch.name, launch.indirect, launch.options


def hand_written_handle(launch: SourceLaunch) -> driver.Handle:
    handle = _hand_written[_key(launch)].handles[launch.name]
    if launch.shared_bytes:
        driver.allow_shared_bytes(handle, launch.shared_bytes)
    return handle


def _shares(functions: Iterable[Function]) -> Iterator[dict[str, str]]:
    """The new sources by name, in batches. The first are small, to give all cores work soon."""
    share: dict[str, str] = {}
    seen, size, total = set(_batches), 0, 0
    for function in functions:
        if function.name not in seen:
            seen.add(function.name)
            share[function.name] = function.source
            size += len(function.source)
        if size > _MIN_BATCH + total / config.num_threads:
            yield share
            share, size, total = {}, 0, total + size
    if share:
        yield share


def compile_functions(functions: Iterable[Function]) -> None:
    """Those that have come are compiled while an iterator makes the rest."""

    def build(share: dict[str, str]) -> None:
        # The loop IR says where FMAs may be formed.
        options = ["--fmad=false", "--ptxas-options=-v"]
        log, image = _log_and_image("\n".join([PRELUDE, *share.values()]), options)
        _batches.update(dict.fromkeys(share, _Batch(image, list(share), log)))

    with workers.stopped_afterwards():
        run_in_parallel(functools.partial(build, share) for share in _shares(functions))


def compile_hand_written(
    launches: Iterable[SourceLaunch], has_control_flow: bool, meanwhile: Callable[[], object]
) -> None:
    """They take longest, so they compile while the caller does something else."""

    def build(launch: SourceLaunch) -> None:
        image = compile_source(PRELUDE * launch.indirect + launch.source, launch.options)
        _hand_written[_key(launch)] = _Batch(image, [launch.name])

    new = {_key(launch): launch for launch in launches if _key(launch) not in _hand_written}

    def tasks() -> Iterator[Callable[[], object]]:
        for launch in sorted(new.values(), key=lambda launch: -len(launch.source)):
            yield functools.partial(build, launch)
        if has_control_flow and not _support_image.cache_info().currsize:
            yield _support_image
        meanwhile()

    with workers.stopped_afterwards():
        run_in_parallel(tasks())


@functools.cache
def _support_image() -> bytes:
    return compile_source(PRELUDE + SUPPORT)


@per_gpu
def support_functions() -> dict[str, driver.Handle]:
    names = re.findall(r"__global__ void (\w+)", SUPPORT)
    return _Batch(_support_image(), names).handles

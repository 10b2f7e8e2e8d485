"""From kernels to functions on the device: emit their source, and compile it with NVRTC."""

import functools
import hashlib
import importlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from functrace.core.errors import DeviceError
from functrace.core.settings import config
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.prelude import PRELUDE, SUPPORT
from functrace.kernels.backends.cuda.codegen.printer import print_kernel
from functrace.kernels.backends.cuda.parts import SourceLaunch
from functrace.kernels.backends.cuda.scope import per_gpu
from functrace.kernels.backends.gpu.lower import lower
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.runtime import disk_cache
from functrace.kernels.runtime.parallel_compile import run_in_parallel

# Starting NVRTC costs about as much as compiling this many characters of kernels.
_MIN_BATCH = 2000
_MAX_BATCHES = 16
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


def _fetch(program: Any, part: str) -> bytes:
    _, size = getattr(_nvrtc(), f"nvrtcGet{part}Size")(program)
    contents = bytearray(size)
    getattr(_nvrtc(), f"nvrtcGet{part}")(program, contents)
    return bytes(contents)


def _run_nvrtc(source: str, options: Sequence[str], output: str) -> bytes:
    """The log, a zero byte, and the output."""
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if int(status):
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            lines = (f"{number:5}  {line}" for number, line in enumerate(source.split("\n"), 1))
            raise RejectedError("\n".join([f"NVRTC failed with {status.name}:", log, *lines]))
        return _fetch(program, "ProgramLog").rstrip(b"\0") + b"\0" + _fetch(program, output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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
    """A kernel's source and launch geometry. See `print_kernel` for `overwritten` and `copies`."""

    def __init__(
        self, kernel: Kernel, schedule: Schedule, overwritten: frozenset[int], copies: int
    ) -> None:
        lowered = lower(kernel, schedule, driver.limits().scheduling, bool(overwritten))
        source = print_kernel("NAME", lowered, overwritten, copies)
        self.name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        self.source = source.replace("NAME", self.name, 1)
        self.blocks, self.block = schedule.blocks, schedule.block
        self.slot_count = len(kernel.slots) * copies

    @property
    def handle(self) -> driver.Handle:
        return _batches[self.name].handles[self.name]

    @property
    def spilled_bytes(self) -> int:
        """What a thread stores in memory for want of registers."""
        return _batches[self.name].spills.get(self.name, 0)

    def call(self, copies: int, slots: Sequence[int]) -> driver.Call:
        geometry = (self.blocks, copies), (self.block,)
        return driver.Call(self.handle, *geometry, 2, [0, 0, *slots], waits=True)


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


def compile_functions(functions: Iterable[Function]) -> None:
    sources = {f.name: f.source for f in functions if f.name not in _batches}
    total = sum(map(len, sources.values()))
    count = min(len(sources), config.num_threads, _MAX_BATCHES, 1 + total // _MIN_BATCH)
    shares: list[dict[str, str]] = [{} for _ in range(count)]
    for name in sorted(sources, key=lambda name: -len(sources[name])):
        min(shares, key=lambda share: sum(map(len, share.values())))[name] = sources[name]

    def build(share: dict[str, str]) -> None:
        # The loop IR says where FMAs may be formed.
        options = ["--fmad=false", "--ptxas-options=-v"]
        log, image = _log_and_image("\n".join([PRELUDE, *share.values()]), options)
        _batches.update(dict.fromkeys(share, _Batch(image, list(share), log)))

    run_in_parallel([functools.partial(build, share) for share in shares])


def compile_hand_written(launches: Iterable[SourceLaunch], meanwhile: Callable[[], object]) -> None:
    """They take longest, so they compile while the caller does something else."""

    def build(launch: SourceLaunch) -> None:
        image = compile_source(PRELUDE * launch.indirect + launch.source, launch.options)
        _hand_written[_key(launch)] = _Batch(image, [launch.name])

    new = {_key(launch): launch for launch in launches if _key(launch) not in _hand_written}
    run_in_parallel([functools.partial(build, launch) for launch in new.values()], meanwhile)


@per_gpu
def support_functions() -> dict[str, driver.Handle]:
    names = re.findall(r"__global__ void (\w+)", SUPPORT)
    return _Batch(compile_source(PRELUDE + SUPPORT), names).handles

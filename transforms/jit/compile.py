"""Compiling the body of a jit call."""

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from functrace.core import timeline
from functrace.core.devices import Device
from functrace.core.locks import COMPILING
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.core.tracing import suspended
from functrace.transforms.jit.recompile_warnings import note_compilation
from functrace.transforms.simplify.driver import simplify

if TYPE_CHECKING:
    from functrace.kernels.runtime.executable import Executable

_MAX_SHOWN = 3
_logger = logging.getLogger("functrace")
# Each is told of a compilation before it starts, and may forbid it by raising.
COMPILE_OBSERVERS: list[Callable[[Device], None]] = []


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Folding may make a NaN, and a program's constants must reach its device."""
    with (
        config.override("debug_floats", False),
        config.override("transfer_guard", "allow"),
        config.override("check_indices", False),
    ):
        yield


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The passes make many objects and little garbage, so collections would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _call_text(name: str, program: Program) -> str:
    """The name and the inputs' types, short enough for one line however many there are."""
    types = [str(var.type.as_seen) for var in program.inputs[-_MAX_SHOWN:]]
    if (hidden := len(program.inputs) - len(types)) > 0:
        types.insert(0, f"{hidden} more")  # the last are shown, as a batch follows the weights
    return f"{name}({', '.join(types)})"


@contextlib.contextmanager
def _compiling(verb: str, name: str, call: str, device: Device) -> Iterator[None]:
    start, span = (
        time.perf_counter(),
        timeline.span("compile", f"compile {name}", call=call, device=device),
    )
    with span, COMPILING, suspended(), _unwatched(), _collector_paused():
        yield
    if config.log_compiles:
        _logger.warning("%s %s for %s in %.3f s", verb, call, device, time.perf_counter() - start)


def executable_for(
    program: Program,
    name: str,
    device: Device,
    donated: frozenset[int] = frozenset(),
    *,
    specialized: bool = False,
) -> "Executable":
    """Compile `program`, once for each choice of device and emitter.

    Unless `specialized`, it gets size-generic code if others like it have had other sizes.
    """
    options = (
        device,
        donated,
        config.cpu_code,
        config.deterministic,
        config.autotune,
        config.cudnn,
        config.check_memory,
    )

    def build() -> "Executable":
        # The compiler loads on first use, which keeps `import functrace` quick.
        from functrace.kernels.pipeline import canonicalize
        from functrace.kernels.runtime.executable import Executable
        from functrace.kernels.runtime.families import family_of

        for observer in COMPILE_OBSERVERS:
            observer(device)
        call = _call_text(name, program)
        with _compiling("Compiled", name, call, device):
            canonical = functools.partial(canonicalize, simplify(program), simplify=simplify)
            family = None if specialized else family_of(program, (name, *options))
            later = functools.partial(_compiling, "Specialized", name, call, device)
            executable = Executable(canonical, program, device, donated, family, later)
        note_compilation(is_new_code=executable.reused_code < 0.5)
        return executable

    executable = program.derive(("executable", *options), build)
    if specialized:
        executable.specialize()
    return executable

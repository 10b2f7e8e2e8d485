"""This processor, and turning LLVM IR into running code for it."""

import contextlib
import ctypes
import ctypes.util
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from functrace.core.locks import hold_during_fork, native
from functrace.kernels.runtime.disk_cache import cached
from functrace.kernels.runtime.parallel_compile import run_in_parallel

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()
hold_during_fork(llvm.ffi.lib._lock)  # any thread may take it, to free code

UNOPTIMIZED = "; unoptimized\n"  # the first line of a module for LLVM's quickest code generator


class Processor(NamedTuple):
    name: str
    features: str
    vector_bytes: int  # 0 if the vector emitter does not know this processor
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def processor() -> Processor:
    """FUNCTRACE_CPU_FEATURES, such as "-avx512f", changes what is detected."""
    name, features = llvm.get_host_cpu_name(), llvm.FeatureMap()
    with contextlib.suppress(RuntimeError):  # on some systems LLVM knows them only by the name
        features = llvm.get_host_cpu_features()
    for change in filter(None, os.environ.get("FUNCTRACE_CPU_FEATURES", "").split(",")):
        if change[0] not in "+-":
            raise ValueError(f"FUNCTRACE_CPU_FEATURES needs a + or a - before {change!r}.")
        features.update(
            {f: change[0] == "+" for f in features if f.startswith(change[1:].rstrip("f"))}
        )
    has = lambda *names: all(map(features.get, names))
    if has("avx512f", "avx512bw", "avx512dq", "avx512vl"):
        vectors = 64, 32
    elif has("avx2", "fma", "f16c"):
        vectors = 32, 16
    else:
        vectors = (16, 32) if llvm.get_process_triple().startswith(("aarch64", "arm64")) else (0, 0)
    return Processor(name, features.flatten(), *vectors)


def _new_machine(level: int = 1) -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=processor().name, features=processor().features, opt=level, jit=True
    )


def cache_key(*ingredients: str) -> list[str]:
    return [llvm.get_process_triple(), str(llvm.llvm_version_info), repr(processor()), *ingredients]


def _generate(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object(module)`, but without llvmlite's one lock. LLVM needs none between
    threads that each have their own machine and context."""
    library = llvm.ffi.lib
    unlocked = getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None:  # a release of llvmlite that is arranged otherwise
        return machine.emit_object(module)
    with llvm.ffi.OutputString() as error:
        if not (code := unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(code), library.LLVMPY_GetBufferSize(code)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(code)


@native
def emit_object(text: str) -> bytes:
    """No optimisation pass runs: the emitters write the code that they want."""
    with (
        _new_machine(0 if text.startswith(UNOPTIMIZED) else 1) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return _generate(machine, module)


_ahead: dict[str, bytes] = {}  # the object code of the last call of `compile_ahead`


def _object_code(text: str) -> bytes:
    return cached(cache_key(text), lambda: emit_object(text))


def compile_ahead(texts: Iterable[str]) -> None:
    """Compile each module while the later ones are written, for `compile_modules` to find."""
    _ahead.clear()
    compile_one = lambda text: (text, _object_code(text))
    _ahead.update(run_in_parallel(functools.partial(compile_one, text) for text in texts))


def compile_modules(texts: Sequence[str]) -> list[bytes]:
    """The object code of each, from the disk cache or else compiled side by side."""
    known = {text: code for text in texts if (code := _ahead.pop(text, None))}
    rest = [text for text in texts if text not in known]
    known.update(zip(rest, run_in_parallel([functools.partial(_object_code, x) for x in rest])))
    return [known[text] for text in texts]


class Library:
    """Loaded object code. Its functions live as long as it does."""

    def __init__(self, *objects: bytes) -> None:
        # In the global context, as a collection might free one of its own before the engine.
        empty = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, _new_machine())  # it owns its machine
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)

    def publish(self, *names: str) -> None:
        """Let code that is loaded later call these functions, for the life of the process."""
        keep_for_ever(self)
        for name in names:
            publish(name, self.address(name))


def publish(name: str, address: int) -> None:
    llvm.add_symbol(name, address)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def keep_for_ever(value: Any) -> None:
    """Worker threads outlive the teardown of modules, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def c_library() -> ctypes.CDLL:
    """The maths and system functions that the interpreter has already loaded."""
    return ctypes.CDLL("ucrtbase") if os.name == "nt" else ctypes.CDLL(None)


@functools.cache
def maths_symbol(name: str) -> str:
    """The symbol by which emitted code calls a function of C's maths library."""
    library = (
        c_library() if hasattr(c_library(), name) else ctypes.CDLL(ctypes.util.find_library("m"))
    )
    publish(f"functrace_c_{name}", address_of(getattr(library, name)))
    return f"functrace_c_{name}"


def provide_maths(text: str) -> None:
    """Publish the C functions that some LLVM IR declares."""
    for name in re.findall(r"^declare \w+ @functrace_c_(\w+)", text, re.M):
        maths_symbol(name)

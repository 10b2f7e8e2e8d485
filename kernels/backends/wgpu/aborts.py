"""Surviving wgpu's `abort`, by which it reports that a submission, a poll or a mapping has failed.

Those calls go through a function that notes where it was, and a handler of the signal jumps back
there. By then wgpu holds no locks. Both are machine code, since a thread that aborts for another
reason may be in no state to run Python; for that one, the handler gives way to the earlier one.
On Windows, Rust ends a process without a signal.
"""

import ctypes
import functools
import os
import signal
from typing import Any

from wgpu.backends.wgpu_native import ffi

from functrace.core.locks import native

ABORTED = (1 << 64) - 1  # which none of those calls returns

# The thread's value of `key` is the place to jump to, or null outside a call.
_MODULE = """define i64 @guard(ptr %function, ptr %object, i64 %number, ptr %last) {{
  %place = alloca [1024 x i8], align 64
  %outer = call ptr {pthread_getspecific}(i64 {key})
  %jumped = call i32 {_setjmp}(ptr %place) returns_twice
  %is_first = icmp eq i32 %jumped, 0
  br i1 %is_first, label %call, label %end
call:
  call i32 {pthread_setspecific}(i64 {key}, ptr %place)
  %returned = call i64 %function(ptr %object, i64 %number, ptr %last)
  br label %end
end:
  %result = phi i64 [%returned, %call], [-1, %0]
  call i32 {pthread_setspecific}(i64 {key}, ptr %outer)
  ret i64 %result
}}

define void @on_abort(i32 %signal) {{
  %place = call ptr {pthread_getspecific}(i64 {key})
  %is_foreign = icmp eq ptr %place, null
  br i1 %is_foreign, label %give_way, label %jump
jump:
  call void {_longjmp}(ptr %place, i32 1)
  unreachable
give_way:
  call i32 {sigaction}(i32 %signal, ptr {earlier}, ptr null)
  call i32 {raise}(i32 %signal)
  ret void
}}"""
_FROM_C = "pthread_getspecific pthread_setspecific _setjmp _longjmp sigaction raise"
_ACTION_BYTES = 512  # more than any system's `struct sigaction`


@native
def _compiled(text: str) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(opt=0, jit=True)  # nothing may stay in registers
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    return engine


def _unguarded(function: Any, object: Any, number: int, last: Any) -> int:
    return ffi.cast("uint64_t(*)(void*, uint64_t, void*)", function)(object, number, last)


@functools.cache
def guard() -> Any:
    """`guard()(function, object, number, pointer)` gives the function's result, or `ABORTED`."""
    libc, key = ctypes.CDLL(None) if os.name == "posix" else None, ctypes.c_ulong()
    if not libc or libc.pthread_key_create(ctypes.byref(key), None):
        return _unguarded
    earlier = ctypes.create_string_buffer(_ACTION_BYTES)
    parts: dict[str, Any] = {name: libc[name] for name in _FROM_C.split()} | {"earlier": earlier}
    pointers = {
        name: f"inttoptr (i64 {ctypes.cast(x, ctypes.c_void_p).value} to ptr)"
        for name, x in parts.items()
    }
    engine = _compiled(_MODULE.format(key=key.value, **pointers))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, earlier)))  # they outlive the modules
    libc.sigaction(signal.SIGABRT, None, earlier)
    libc.signal(signal.SIGABRT, ctypes.c_void_p(engine.get_function_address("on_abort")))
    type = "uint64_t(*)(void*, void*, uint64_t, void*)"
    return ffi.cast(type, engine.get_function_address("guard"))

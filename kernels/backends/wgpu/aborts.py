"""Surviving wgpu's `abort`, by which it reports a failure of a submission or a poll.

A handler of the signal stops just the thread that made the call. It is machine code, since any
other thread that aborts may be in no state to run Python. For those it puts the earlier handler
back. On Windows, Rust ends a process without a signal.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from functrace.core.locks import native

_HANDLER = """define void @on_abort(i32 %signal) {{
  %thread = call ptr {pthread_self}()
  %is_ours = icmp eq ptr %thread, {thread}
  br i1 %is_ours, label %stop, label %pass_on
stop:
  call void {stop}()
  ret void
pass_on:
  call i32 {sigaction}(i32 %signal, ptr {earlier}, ptr null)
  call i32 {raise}(i32 %signal)
  ret void
}}"""
_ACTION_BYTES = 512  # more than any system's `struct sigaction`


@native
def _compiled(text: str) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    return engine


def stop_instead_of_aborting(report: Callable[[], None]) -> None:
    """If native code aborts on this thread, it calls `report` and then sleeps for ever."""
    if os.name != "posix":
        return

    def stop() -> None:
        report()
        threading.Event().wait()

    libc, earlier = ctypes.CDLL(None), ctypes.create_string_buffer(_ACTION_BYTES)
    parts = {name: libc[name] for name in ("pthread_self", "sigaction", "raise")}
    parts |= {"stop": ctypes.CFUNCTYPE(None)(stop), "earlier": earlier}  # type: ignore[dict-item]
    addresses = {name: ctypes.cast(x, ctypes.c_void_p).value for name, x in parts.items()}
    addresses["thread"] = threading.get_ident()
    pointers = {name: f"inttoptr (i64 {x} to ptr)" for name, x in addresses.items()}
    engine = _compiled(_HANDLER.format(**pointers))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, parts)))  # they outlive the modules
    libc.sigaction(signal.SIGABRT, None, earlier)
    libc.signal(signal.SIGABRT, ctypes.c_void_p(engine.get_function_address("on_abort")))

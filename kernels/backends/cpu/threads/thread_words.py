"""Thread-local storage that Python sets and compiled code reads, without the interpreter."""

import ctypes

from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.llvm.builder import Function, Value


def python_function(name: str) -> int:
    return machine.address_of(getattr(ctypes.pythonapi, name))


def _call(name: str, *words: int) -> int:
    signature = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (len(words) + 1))
    return signature(python_function(name))(*words)


class ThreadWord:
    """An address for each thread, which is null until that thread sets it."""

    def __init__(self, name: str) -> None:
        self._symbol, self._key = Value(f"@{name}", "ptr"), _call("PyThread_tss_alloc")
        _call("PyThread_tss_create", self._key)

    def publish(self) -> None:
        """Let code that is loaded from now on find it."""
        machine.publish(self._symbol.name[1:], self._key)
        machine.publish("functrace_PyThread_tss_get", python_function("PyThread_tss_get"))

    def set(self, address: int) -> None:
        _call("PyThread_tss_set", self._key, address)

    def load(self, f: Function) -> Value:
        f.declarations[self._symbol.name] = f"{self._symbol.name} = external global i64"
        return f.call("functrace_PyThread_tss_get", self._symbol, returns=self._symbol)


# In the thread of one of several CPU devices: its own pool, and its seat among the others.
OWN_POOL, SEAT = ThreadWord("functrace_own_pool"), ThreadWord("functrace_seat")

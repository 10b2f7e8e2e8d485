"""How CPU code calls back into Python, for the host calls of a plan.

A callback of ctypes would not do. It prints and drops an exception that a signal handler raises as
the function is entered, and returns an arbitrary result.
"""

import ctypes
import functools
from collections.abc import Sequence

from functrace.core.devices import CPU
from functrace.kernels.backends.cpu import machine
from functrace.kernels.ir.plan import HostCall
from functrace.kernels.runtime.host_calls import run_host_call

_PYTHON = "PyGILState_Ensure", "PyGILState_Release", "PyObject_CallFunction", "Py_DecRef"
_CALL_PYTHON = r"""
@two_integers = private constant [3 x i8] c"LL\00"
declare i32 @functrace_PyGILState_Ensure()
declare void @functrace_PyGILState_Release(i32)
declare ptr @functrace_PyObject_CallFunction(ptr, ptr, ...)
declare void @functrace_Py_DecRef(ptr)

define i64 @call_python(ptr %closure, i64 %number, i64 %addresses) {
  %place = getelementptr ptr, ptr %closure, i64 1
  %function = load ptr, ptr %place
  %state = call i32 @functrace_PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @functrace_PyObject_CallFunction(
      ptr %function, ptr @two_integers, i64 %number, i64 %addresses)
  call void @functrace_Py_DecRef(ptr %result)
  call void @functrace_PyGILState_Release(i32 %state)
  %raised = icmp eq ptr %result, null
  %stop = zext i1 %raised to i64
  ret i64 %stop
}
"""


@functools.cache
def _call_python() -> int:
    for name in _PYTHON:
        machine.publish(f"functrace_{name}", machine.address_of(getattr(ctypes.pythonapi, name)))
    machine.keep_for_ever(library := machine.Library(*machine.compile_modules([_CALL_PYTHON])))
    return library.address("call_python")


class Callbacks:
    """A closure at `address`, whose first word is a function. Native code calls that with the
    closure, a step's number and the addresses of its buffers, and stops unless the result is 0.

    The exception then stays set, and ctypes raises it when the native code returns.
    """

    def __init__(self, steps: Sequence[HostCall]) -> None:
        def dispatch(number: int, addresses: int) -> None:
            step = steps[number]
            words = (ctypes.c_int64 * len(step.buffers)).from_address(addresses)
            run_host_call(step, words[:], CPU)

        self._dispatch = dispatch
        self._closure = (ctypes.c_void_p * 2)(_call_python(), id(dispatch)) if steps else None
        self.address = ctypes.addressof(self._closure) if self._closure else 0

"""How CPU code calls back into Python, for the host calls of a plan."""

import ctypes
import threading
from collections.abc import Sequence

from functrace.core.devices import CPU
from functrace.kernels.ir.plan import HostCall
from functrace.kernels.runtime.host_calls import run_host_call


class _Failure(threading.local):
    error: BaseException | None = None


_failure = _Failure()


class Callbacks:
    """Native code calls `address(number, addresses of the step's buffers)`, and stops unless that
    gives 1. Its caller then calls `raise_failure`."""

    def __init__(self, steps: Sequence[HostCall]) -> None:
        def dispatch(number: int, addresses: Sequence[int]) -> int:
            try:
                run_host_call(steps[number], addresses[: len(steps[number].buffers)], CPU)
            except BaseException as error:  # ctypes would print it and carry on
                _failure.error = error
                return 0
            return 1

        word = ctypes.c_int64
        self._function = ctypes.CFUNCTYPE(word, word, ctypes.POINTER(word))(dispatch)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value


def raise_failure() -> None:
    error, _failure.error = _failure.error, None
    # With no error, Ctrl-C arrived as a callback was being entered, before it could be caught.
    raise error or KeyboardInterrupt

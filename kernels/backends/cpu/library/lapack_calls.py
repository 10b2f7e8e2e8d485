"""Calling SciPy's LAPACK and BLAS from emitted code, on one matrix of a stack at a time.

The code names each routine by a symbol that gets its address when the code is loaded, so the disk
cache holds no address.
"""

import ctypes
import functools
import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.core.locks import hold_during_fork
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.library.batches import aligned
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import element_of
from functrace.kernels.backends.cpu.threads import layout
from functrace.kernels.backends.cpu.threads.pool import give_way
from functrace.primitives.lapack import PREFIXES

_GATE = "functrace_lapack_gate"
_STRIP = 16  # rows that a transposing copy reads side by side


class _Gate:
    """What `locks.native` is to calls from Python: a fork or the exit closes it, and waits for the
    threads inside. Its words are their number, and the thread that has closed it, or 0."""

    def __init__(self) -> None:
        self.words = np.zeros(2, np.uint64)
        machine.keep_for_ever(self.words)
        machine.publish(_GATE, self.words.ctypes.data)
        hold_during_fork(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self.words.fill(0))

    def __enter__(self) -> None:
        self.words[1] = threading.get_ident()
        time.sleep(0)  # a memory barrier, as it gives up a lock
        while self.words[0]:
            time.sleep(0.001)

    def __exit__(self, *error: object) -> None:
        self.words[1] = 0


_gate = functools.cache(_Gate)


def within_gate(f: Function, body: Callable[[], None]) -> None:
    """The step must have released the interpreter, as this may wait for another thread."""
    f.declarations[_GATE] = f"@{_GATE} = external global i64"
    gate, caller = (
        Value(f"@{_GATE}", "ptr"),
        f.word(f.word(f.arguments[0], 0), layout.CALLER, "i64"),
    )
    count = lambda change: f.emit(f"atomicrmw add {gate}, i64 {change} seq_cst", "i64")

    def try_to_enter() -> tuple[Value, list[Value]]:
        count(1)
        closer = f.emit(f"load atomic i64, {f.at(gate, 'i64', 1)} seq_cst, align 8", "i64")
        closed = f.binary("and", *(f.binary("icmp ne", closer, x) for x in (0, caller)))
        with f.when(closed):
            count(-1)
            give_way(f)
        return closed, []

    f.iterate([], try_to_enter)
    body()
    count(-1)


def _capsule(library: str, name: str) -> Any:
    return importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]


def _signature(capsule: Any) -> bytes:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    return prototype(("PyCapsule_GetName", ctypes.pythonapi))(capsule)


@functools.cache
def is_available() -> bool:
    """The calls here pass 32-bit integers, and SciPy can be built for others."""
    return b"(int *, int *," in _signature(_capsule("lapack", "dgetrf"))


def provide(text: str) -> None:
    """Publish the routines that some LLVM IR declares."""
    for library, name in set(
        re.findall(r"^declare void @functrace_(lapack|blas)_(\w+)", text, re.M)
    ):
        _gate()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_in, capsule = (
            prototype(("PyCapsule_GetPointer", ctypes.pythonapi)),
            _capsule(library, name),
        )
        machine.publish(f"functrace_{library}_{name}", pointer_in(capsule, _signature(capsule)))


class Matrix(NamedTuple):
    """Element (i, j) is at `start + i * strides[0] + j * strides[1]`. A vector is one row."""

    start: Value
    dtype: DType
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def T(self) -> "Matrix":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])


class Frame:
    """The code for one item. A complex number is a vector of two lanes."""

    def __init__(self, f: Function, dtype: DType, memory: Value) -> None:
        self.f, self.dtype, self.memory, self.used = f, dtype, memory, 0
        self.is_complex = dtype in dtypes.COMPLEX
        self._status = f.allocate("i32", 1)

    def array(self, *shape: int, dtype: DType = None) -> Matrix:
        """Working memory, in LAPACK's column-major order."""
        dtype, (height, width) = self.dtype if dtype is None else dtype, (1, *shape)[-2:]
        start = self.f.at(self.memory, "i8", self.used)
        self.used += aligned(height * width * dtype.itemsize)
        return Matrix(start, dtype, (height, width), (1, height))

    def work(self, length: int, dtype: DType = None) -> tuple[Matrix, int]:
        return self.array(length, dtype=dtype), length

    def call(self, name: str, *arguments: Any, library: str = "lapack") -> Value:
        """Fortran takes everything by reference. LAPACK's last argument, the status, is added, and
        the result is whether that is 0."""
        f = self.f

        def reference(x: Matrix | str | int) -> Value:
            # Little-endian, so a word also serves as a character or a 32-bit integer.
            return (
                x.start if isinstance(x, Matrix) else f.table([ord(x) if isinstance(x, str) else x])
            )

        status = [self._status] if library == "lapack" else []
        symbol = f"functrace_{library}_{PREFIXES[self.dtype.char]}{name}"
        f.call(symbol, *map(reference, arguments), *status)
        return f.binary("icmp eq", f.load(self._status, "i32"), 0) if status else constant(1, "i1")

    def number(self, value: float, dtype: DType) -> Value:
        real = constant(value, element_of(dtypes.to_real(dtype) if dtype.kind == "c" else dtype))
        if dtype.kind != "c":
            return real
        return Value(f"<{real}, {constant(0, real.element)}>", real.element, 2)

    def _place(self, a: Matrix, i: Integer, j: Integer) -> Value:
        sizes = (stride * a.dtype.itemsize for stride in a.strides)
        return self.f.at(a.start, "i8", self.f.affine(*zip((i, j), sizes)))

    def load(self, a: Matrix, i: Integer, j: Integer) -> Value:
        _, element, lanes = self.number(0, a.dtype)
        return self.f.load(self._place(a, i, j), element, lanes)

    def store(self, a: Matrix, i: Integer, j: Integer, x: Value) -> None:
        if x.element != (element := self.number(0, a.dtype).element):
            x = self.f.cast("fpext" if element == "double" else "fptrunc", x, element)
        self.f.store(self._place(a, i, j), x)

    def each(self, shape: Sequence[int], body: Callable[..., Any], *initial: Value) -> Any:
        """`values = body(i, j, *values)`, in an order that suits either layout."""
        f, (height, width) = self.f, shape

        def strip(top: Value, *values: Value) -> Any:
            end = f.least(f.binary("add", top, _STRIP), height)
            column = lambda j, *x: f.loop(top, end, 1, lambda i, *x: body(i, j, *x), *x)
            return f.loop(0, width, 1, column, *values)

        if height == 1:
            return f.loop(0, width, 1, lambda j, *x: body(constant(0), j, *x), *initial)
        return f.loop(0, height, _STRIP, strip, *initial)

    def fill(self, target: Matrix, element: Callable[[Value, Value], Value]) -> None:
        self.each(target.shape, lambda i, j: self.store(target, i, j, element(i, j)))

    def copy(self, source: Matrix, target: Matrix) -> None:
        """As much as the source has."""
        if source.strides == target.strides and source[1:3] == target[1:3]:
            size = source.shape[0] * source.shape[1] * source.dtype.itemsize
            self.f.call(
                "llvm.memcpy.p0.p0.i64", target.start, source.start, size, constant(0, "i1")
            )
        else:
            self.fill(target._replace(shape=source.shape), lambda i, j: self.load(source, i, j))

    def copy_if_finite(self, source: Matrix, target: Matrix, *, lower: bool = False) -> Value:
        """Copy, and tell whether all is finite, or all of the `lower` triangle."""
        f = self.f

        def one(i: Value, j: Value, finite: Value) -> list[Value]:
            self.store(target, i, j, x := self.load(source, i, j))
            wild = f.any_lane(f.binary("fcmp ueq", f.intrinsic("fabs", x), np.inf))  # type: ignore[arg-type]
            wild = f.binary("and", wild, f.binary("icmp sge", i, j)) if lower else wild
            return [f.select(wild, constant(0, "i1"), finite)]

        return self.each(source.shape, one, constant(1, "i1"))[0]

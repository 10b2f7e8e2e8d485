"""Arrays: the common interface, and the kinds that hold data.

Higher layers attach the operators and NumPy's methods to `Array`, since those bind primitives.
"""

import ctypes
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import (
    CPU,
    CUDA,
    Device,
    allocate_on_gpu,
    current_device,
    gpu_transfers,
    on_gpu,
)
from functrace.core.dtypes import DType
from functrace.core.errors import DeviceError, located
from functrace.core.types import ArrayType, Shape


class Array:
    """An immutable array: either data on a device, or a stand-in for it during a transform."""

    __slots__ = ("__weakref__", "type")
    __array_priority__ = 100  # NumPy's operators defer to ours
    __hash__: ClassVar[None] = None  # type: ignore[assignment]
    type: ArrayType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def weak_type(self) -> bool:
        return self.type.weak_type

    @property
    def itemsize(self) -> int:
        return self.type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        """The values in host memory, read-only, for a `purpose` that an error can name.

        A `discrete` purpose, such as a branch or a shape, has no gradient to lose.
        """
        raise NotImplementedError

    def concrete_value(self) -> "ConcreteArray":
        """Of a tracer: the array that it stands for, if that is known."""
        raise NotImplementedError

    def _scalar(self, purpose: str, *, discrete: bool) -> Any:
        if self.size != 1:
            error = ValueError if purpose == "`if` or bool()" else TypeError
            problem = f"{purpose} needs one element, but got a {self.type} array."
            raise error(located(problem, "Reduce it first, say with .any(), .all() or .sum()."))
        return self.host_value(purpose, discrete=discrete).item()

    def __bool__(self) -> bool:
        return bool(self._scalar("`if` or bool()", discrete=True))

    def __int__(self) -> int:
        return int(self._scalar("int()", discrete=True))

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGER or self.ndim:
            raise TypeError(located(f"Only an integer scalar can be an index, not {self.type}."))
        return int(self._scalar("Use as a Python integer", discrete=True))

    def __float__(self) -> float:
        return float(self._scalar("float()", discrete=False))

    def __complex__(self) -> complex:
        return complex(self._scalar("complex()", discrete=False))

    def item(self, *index: Any) -> Any:
        """One element, as a Python scalar."""
        return self.host_value(".item()").item(*index)

    def tolist(self) -> Any:
        """The elements, as nested Python lists."""
        return self.host_value(".tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype is dtypes.KEY:
            problem = "A typed random key cannot be converted to a NumPy array."
            raise TypeError(located(problem, "Use random.key_data(key) to get its bits."))
        return np.array(self.host_value("Conversion to a NumPy array"), dtype, copy=copy)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(located("A scalar array has no len()."))
        return self.shape[0]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        problem = "Arrays are immutable, so `x[i] = y` is not possible."
        raise TypeError(located(problem, "Write `x = x.at[i].set(y)`."))

    def __copy__(self) -> "Array":
        return self.__deepcopy__({})  # another object, which outlives the donation of this one

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> "Array": ...
        def __iter__(self) -> Iterator["Array"]: ...
        def __neg__(self) -> "Array": ...
        def __add__(self, other: Any) -> "Array": ...
        def __eq__(self, other: Any) -> "Array": ...  # type: ignore[override]
        def __ne__(self, other: Any) -> "Array": ...  # type: ignore[override]

        __pos__ = __abs__ = __invert__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __matmul__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __rmatmul__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__


class _Exposed:
    """Shows NumPy some memory, which stays alive as long as the view."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, address: int, type: ArrayType) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": type.shape,
            "typestr": f"|V{type.dtype.itemsize}",  # the interface cannot name every type
            "version": 3,
        }


def host_view(owner: Any, address: int, type: ArrayType) -> np.ndarray:
    """A writable NumPy view of row-major host memory that `owner` keeps alive."""
    return np.asarray(_Exposed(owner, address, type)).view(dtypes.storage(type.dtype))


def cuda_view(owner: Any, address: int, type: ArrayType) -> Any:
    """A writable CuPy view of row-major device memory that `owner` keeps alive."""
    cupy = CUDA.xp
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, type.nbytes, owner, 0), 0)
    return cupy.ndarray(type.shape, dtypes.storage(type.dtype), pointer)


class ConcreteArray(Array):
    """An array with data, which it holds in either or both of two forms.

    Eager operations use `buffer`, a NumPy or CuPy array with any strides. Compiled code uses
    `address`, the start of a row-major copy that `memory` keeps alive. Each is made from the
    other on first use, so neither kind of caller pays for the other's. Until then, `known_buffer`
    or `memory` is None.
    """

    __slots__ = ("known_address", "known_buffer", "memory")
    device: ClassVar[Device]
    known_buffer: Any
    known_address: int
    memory: Any

    def __init__(self, buffer: Any, type: ArrayType, memory: Any = None, address: int = 0) -> None:
        self.known_buffer, self.type = buffer, type
        self.memory, self.known_address = memory, address

    @property
    def buffer(self) -> Any:
        if self.known_buffer is None:
            if self.memory is None:
                problem = f"This {self.type} array was deleted, or donated to a jitted function."
                remedy = "Use that call's results, or do not donate it."
                raise RuntimeError(located(problem, remedy))
            view = cuda_view if self.device is CUDA else host_view
            self.known_buffer = view(self.memory, self.known_address, self.type)
        return self.known_buffer

    @property
    def address(self) -> int:
        if self.memory is None:
            data, address = self._row_major()
            if self.memory is None:  # another thread may be using a copy that it made meanwhile
                self.known_address, self.memory, self.known_buffer = address, data, data
        return self.known_address

    def _row_major(self) -> tuple[Any, int]:
        raise NotImplementedError

    def copied_buffer(self) -> Any:
        """A row-major copy of `buffer`."""
        return self.device.entered(self.device.retry_on_oom(self.buffer.copy))()

    def is_deleted(self) -> bool:
        return self.known_buffer is None and self.memory is None

    def delete(self) -> None:
        """Give up the data. Views that were already taken stay valid."""
        self.known_address, self.memory, self.known_buffer = 0, None, None

    def is_ready(self) -> bool:
        """Whether the computation of this array has finished."""
        return True

    def block_until_ready(self) -> "ConcreteArray":
        """Wait until the computation of this array has finished."""
        return self

    def devices(self) -> set[Device]:
        return {self.device}

    def __deepcopy__(self, memo: Any) -> "ConcreteArray":
        return type(self)(self.buffer, self.type)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.host_value("Pickling"), self.type)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification and not self.ndim else str(self)

    def __str__(self) -> str:
        return repr(self) if self.dtype is dtypes.KEY else str(self.host_value("str()"))

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(<deleted> {self.type})"
        text = np.array2string(self.host_value("repr()"), separator=", ", prefix="Array(")
        shape = f"shape={self.shape}, " if not self.size else ""
        weak = ", weak_type=True" if self.weak_type else ""
        return f"Array({text}, {shape}dtype={self.dtype.name}{weak})"


class HostArray(ConcreteArray):
    """An array on the CPU."""

    __slots__ = ()
    device = CPU

    def _row_major(self) -> tuple[Any, int]:
        data = self.buffer
        if not (data.flags.c_contiguous and data.flags.aligned):
            data = np.array(data, order="C")
        try:
            return data, ctypes.addressof(ctypes.c_char.from_buffer(data))
        except (TypeError, ValueError):  # read-only, empty or bfloat16: this way is slower
            return data, data.ctypes.data

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        view = self.buffer.view()
        view.flags.writeable = False
        return view


class Constant(HostArray):
    """A Python scalar or NumPy array used as an operand: it goes where the other operands are."""

    __slots__ = ()


class CudaArray(ConcreteArray):
    """An array on the GPU. All work is queued on CUDA's default stream."""

    __slots__ = ()
    device = CUDA

    def _row_major(self) -> tuple[Any, int]:
        data = self.buffer
        if not data.flags.c_contiguous or data.data.ptr % 16:  # kernels use 16-byte accesses
            data = self.copied_buffer()
        return data, data.data.ptr

    @on_gpu
    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        copy = np.empty(self.shape, dtypes.storage(self.dtype))
        packed = None if self.known_buffer is None else CUDA.xp.ascontiguousarray(self.buffer)
        address = self.address if packed is None else packed.data.ptr
        gpu_transfers().download(copy.ctypes.data, address, copy.nbytes)
        copy.flags.writeable = False
        return copy

    @on_gpu
    def is_ready(self) -> bool:
        return bool(CUDA.xp.cuda.Stream.null.done)

    @on_gpu
    def block_until_ready(self) -> "ConcreteArray":
        CUDA.xp.cuda.Stream.null.synchronize()
        return self


ARRAY_CLASS: dict[Device, type[ConcreteArray]] = {CPU: HostArray, CUDA: CudaArray}
CONCRETE = frozenset([HostArray, Constant, CudaArray])  # quicker to look in than `isinstance`


def to_device(x: ConcreteArray, device: Device) -> ConcreteArray:
    """`x`, placed on `device`. Its memory has been read by the time this returns."""
    if type(x) is ARRAY_CLASS[device]:
        return x
    if device is CPU:
        return HostArray(x.host_value("A transfer") if x.device is CUDA else x.buffer, x.type)
    return _uploaded(x)


@on_gpu
def _uploaded(x: ConcreteArray) -> ConcreteArray:
    memory = allocate_on_gpu(max(x.type.nbytes, 8))
    gpu_transfers().upload(memory.ptr, x.buffer)
    return CudaArray(None, x.type, memory, memory.ptr)


def common_device(operands: Sequence[ConcreteArray], name: str) -> Device:
    """The device on which the operation `name` must run."""
    classes = set(map(type, operands))
    if CudaArray not in classes:
        return CPU if HostArray in classes else current_device()
    if HostArray in classes:
        examples = (next(x for x in operands if type(x) is kind) for kind in ARRAY_CLASS.values())
        found = " and ".join(f"{x.type} on {x.device}" for x in examples)
        raise DeviceError(
            located(
                f"{name} got arrays on different devices: {found}.",
                "Move them to one device with functrace.device_put(x, device).",
            )
        )
    return CUDA


def _restore(values: np.ndarray, type: ArrayType) -> ConcreteArray:
    return to_device(Constant(values, type), current_device())

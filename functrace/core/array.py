"""Arrays: the interface that tracers share, and the concrete arrays that hold data.

Higher layers attach the operators and NumPy's methods to `Array`, since those bind primitives.
`array_interface` declares them for type checkers.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeGuard

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import CPU, Device, Handle, Ticket, current_device
from functrace.core.dtypes import DType
from functrace.core.errors import DeviceError, located
from functrace.core.settings import config
from functrace.core.transfer_guards import guard
from functrace.core.types import ArrayType, Shape

if TYPE_CHECKING:
    from functrace.core.array_interface import ArrayInterface

    _Base = ArrayInterface["Array"]
else:
    _Base = object


class Array(_Base):
    """An immutable array: either data on a device, or a stand-in for it during a transform."""

    __slots__ = ("__weakref__", "assigned_sharding", "type")
    __array_priority__ = 100  # NumPy's operators defer to ours
    __hash__: ClassVar[None] = None  # type: ignore[assignment]
    type: ArrayType
    assigned_sharding: Any  # set only on the arrays that were given one

    @property
    def shape(self) -> Shape:
        """The length of each axis. It is known even while the array is traced."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.type.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.type.size

    @property
    def weak_type(self) -> bool:
        """Whether its type gives way to the other operand's, as a Python scalar's does."""
        return self.type.weak_type

    @property
    def aval(self) -> ArrayType:
        """Its `ShapedArray`: the shape, the element type and whether that is weak."""
        return self.type

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements."""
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
        """One element, as a Python scalar.

        With no `index` the array must have just one element. One integer indexes the flattened
        array, and several give coordinates. It waits for the device. Under `jit`, an array that
        depends on the arguments has no value to give.

        >>> jnp.array([[1, 2], [3, 4]]).item(1, 0)
        3
        """
        return self.host_value(".item()").item(*index)

    def tolist(self) -> Any:
        """The elements, as nested Python lists.

        A scalar array gives a Python scalar. It waits for the device. Under `jit`, an array that
        depends on the arguments has no value to give.

        >>> jnp.arange(4).reshape(2, 2).tolist()
        [[0, 1], [2, 3]]
        """
        return self.host_value(".tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.dtype in dtypes.KEYS:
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


class ConcreteArray(Array):
    """An array with data on a `device`, which it holds in either or both of two representations.

    Eager operations use `buffer`, an array of the device's module with any strides. Compiled code
    uses `handle`, which names a row-major copy that `memory` keeps alive. Each is made from the
    other on first use, so neither kind of caller pays for the other's. Until then, `known_buffer`
    or `memory` is None. On a device with no array module, `buffer` is always None.
    """

    __slots__ = ("device", "known_buffer", "known_handle", "memory", "ticket")
    device: Device
    placement: Device | None  # for dispatch: the `device`, or None for a `Constant`
    known_buffer: Any
    known_handle: Handle
    memory: Any
    ticket: Ticket | None  # for the work that makes it; unused on the host

    def __init__(
        self,
        buffer: Any,
        type: ArrayType,
        device: Device = CPU,
        handle: Handle = None,
        memory: Any = None,
    ) -> None:
        self.known_buffer, self.type, self.device = buffer, type, device
        self.known_handle, self.memory, self.ticket = handle, memory, device.ticket

    @property
    def buffer(self) -> Any:
        if self.known_buffer is None:
            if self.memory is None:
                problem = f"This {self.type} array was deleted, or donated to a jitted function."
                remedy = "Use that call's results, or do not donate it."
                raise RuntimeError(located(problem, remedy))
            self.known_buffer = self.device.view(self.memory, self.known_handle, self.type)
        return self.known_buffer

    @property
    def handle(self) -> Handle:
        if self.memory is None:
            handle, data = self.device.row_major(self.buffer)
            if self.memory is None:  # another thread may be using a copy that it made meanwhile
                self.known_handle, self.memory, self.known_buffer = handle, data, data
        return self.known_handle

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        if not self.device.is_host and config.transfer_guard_device_to_host != "allow":
            guard(config.transfer_guard_device_to_host, "device-to-host", self.type)
        if self.known_buffer is None and not self.device.is_host:
            values = self.device.download(self.handle, self.type)
        else:
            values = self.device.to_numpy(self.buffer)
        values.flags.writeable = False
        return values

    def copied_buffer(self) -> Any:
        """A row-major copy of `buffer`."""
        return self.device.entered(self.device.retry_on_oom(self.buffer.copy))()

    def shared_buffer(self) -> Any:
        """The buffer to show another library: row-major, as not all can read negative strides."""
        if self.dtype in dtypes.KEYS:
            problem = "A typed random key cannot be shared with another library."
            raise BufferError(located(problem, "Use random.key_data(key) to get its bits."))
        if self.dtype in dtypes.NARROW:
            problem = f"An array of {self.dtype} cannot be shared with another library."
            raise BufferError(located(problem, "Share its bytes, with .view(uint8)."))
        if not self.buffer.flags.c_contiguous or not getattr(self.buffer.flags, "writeable", True):
            self.known_buffer = self.copied_buffer()
        return self.buffer

    def is_deleted(self) -> bool:
        return self.known_buffer is None and self.memory is None

    def delete(self) -> None:
        """Give up the data. Views that were already taken stay valid."""
        self.known_handle = self.memory = self.known_buffer = None

    def is_ready(self) -> bool:
        """Whether the computation of this array has finished. It does not wait."""
        return self.device.is_host or not self.ticket or self.ticket.is_done()

    def block_until_ready(self) -> "ConcreteArray":
        """Wait until the computation of this array has finished."""
        self.device.synchronize()
        return self

    def devices(self) -> set[Device]:
        return {self.device}

    def __deepcopy__(self, memo: Any) -> "ConcreteArray":
        return type(self)(self.buffer, self.type, self.device, self.known_handle, self.memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.host_value("Pickling"), self.type)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification and not self.ndim else str(self)

    def __str__(self) -> str:
        return repr(self) if self.dtype in dtypes.KEYS else str(self.host_value("str()"))

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(<deleted> {self.type})"
        values = self.host_value("repr()")
        if self.dtype in dtypes.WIDE_KEYS:
            values = values[..., None].view(np.uint64)
        text = np.array2string(values, separator=", ", prefix="Array(")
        shape = f"shape={self.shape}, " if not self.size else ""
        weak = ", weak_type=True" if self.weak_type else ""
        return f"Array({text}, {shape}dtype={self.dtype.name}{weak})"


# The same slot under a second name, which a `Constant` can override at no cost to other arrays.
ConcreteArray.placement = vars(ConcreteArray)["device"]


class Constant(ConcreteArray):
    """A Python scalar or NumPy array used as an operand: it goes where the other operands are."""

    __slots__ = ()
    placement = None


CONCRETE = frozenset([ConcreteArray, Constant])  # quicker to look in than `isinstance`


def is_on_host(x: object) -> TypeGuard[ConcreteArray]:
    """Whether `x` is an array whose `buffer` can be read without tracing or waiting."""
    return type(x) in CONCRETE and x.device.is_host  # type: ignore[attr-defined]


def to_device(x: ConcreteArray, device: Device) -> ConcreteArray:
    """`x`, placed on `device`. Its memory has been read by the time this returns."""
    if x.placement is device:
        return x
    if config.transfer_guard_host_to_device != "allow" and is_on_host(x) and x.type.ndim:
        is_upload = type(x) is Constant or not device.is_host  # CPU devices share their memory
        if is_upload:
            guard(config.transfer_guard_host_to_device, "host-to-device", x.type)
    values = x.buffer if is_on_host(x) else x.host_value("A transfer")
    if device.is_host:
        return ConcreteArray(values, x.type, device)
    handle, memory = device.allocate(values.nbytes)
    device.upload(handle, values)
    return ConcreteArray(None, x.type, device, handle, memory)


def common_device(operands: Sequence[ConcreteArray], name: str) -> Device:
    """The device on which the operation `name` must run."""
    placed = {x.placement: x for x in reversed(operands) if x.placement}
    if len(placed) > 1:  # arrays on the first device of a kind, where new ones go, follow the rest
        chosen = {device.name for device in placed if device.index}
        placed = {d: x for d, x in placed.items() if d.index or d.name not in chosen}
    if len(placed) > 1:
        listed = sorted(placed.values(), key=lambda x: repr(x.device))
        found = " and ".join(f"{x.type} on {x.device}" for x in listed)
        remedy = "Move them to one device with functrace.device_put(x, device)."
        raise DeviceError(located(f"{name} got arrays on different devices: {found}.", remedy))
    return placed.popitem()[0] if placed else current_device()


def _restore(values: np.ndarray, type: ArrayType) -> ConcreteArray:
    return to_device(Constant(values, type), current_device())

"""Where an array's data lies. An array is always whole on one device."""

import abc
from dataclasses import dataclass

from functrace.core.array import ConcreteArray
from functrace.core.devices import Device
from functrace.core.types import Shape

__all__ = ["Sharding", "SingleDeviceSharding"]


class Sharding(abc.ABC):
    """A placement of an array's elements on devices."""

    @property
    @abc.abstractmethod
    def device_set(self) -> set[Device]: ...


@dataclass(frozen=True)
class SingleDeviceSharding(Sharding):
    """The whole array on one device."""

    device: Device
    num_devices = 1
    is_fully_addressable = True
    is_fully_replicated = True

    @property
    def device_set(self) -> set[Device]:
        return {self.device}

    def shard_shape(self, global_shape: Shape) -> Shape:
        return tuple(global_shape)


ConcreteArray.sharding = property(lambda x: SingleDeviceSharding(x.device))  # type: ignore[attr-defined]

"""The devices of each platform, as JAX's back ends list them."""

from functrace.core.devices import Client, Device, current_device, device_named, usable_devices
from functrace.transforms.jit.api import clear_caches

__all__ = ["backends", "clear_backends", "get_backend", "get_default_device"]


def get_default_device() -> Device:
    """Where new arrays go."""
    return current_device()


def get_backend(platform: str | None = None) -> Client:
    """The client of "cpu", of "cuda" (or "gpu"), of "wgpu", or of the default device."""
    return (current_device() if platform is None else device_named(platform)).client


def backends() -> dict[str, Client]:
    """The client of each usable kind of device, by name."""
    return {device.name: device.client for device in usable_devices()}


def clear_backends() -> None:
    """Forget what has been compiled. Arrays stay valid."""
    clear_caches()

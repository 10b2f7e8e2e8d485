"""`jax._src.compiler`. Libraries replace its function, to see or forbid each compilation."""

from functrace.core.devices import Device
from functrace.transforms.jit.compile import COMPILE_OBSERVERS


def backend_compile_and_load(backend: Device) -> None:
    """Called before a program is compiled for `backend`, which has a `platform`."""


# The name is looked up at each call, to find a replacement.
COMPILE_OBSERVERS.append(lambda device: backend_compile_and_load(device))

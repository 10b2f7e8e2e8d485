"""`jax._src.xla_bridge`."""

from functrace._placement import default_backend, device_count, devices, local_devices  # noqa: F401
from functrace.extend.backend import backends, get_backend  # noqa: F401

# The back ends whose number of devices is settled. Libraries look before they ask for more.
_backends: dict[str, object] = {}

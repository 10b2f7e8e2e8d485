"""A part of `jax.experimental.colocated_python`. It can only be imported."""

from functrace._jax_compat.absent import absent

_ADVICE = "Python runs only in the process that calls it."

DeviceList = absent("jax.experimental.colocated_python.serialization.DeviceList", _ADVICE)

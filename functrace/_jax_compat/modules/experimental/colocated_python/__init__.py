"""`jax.experimental.colocated_python`, for remote hosts. It can only be imported."""

from functrace import _exports
from functrace._jax_compat.absent import absent, absent_decorator

_MODULE = "jax.experimental.colocated_python"
_ADVICE = "Python runs only in the process that calls it."

colocated_cpu_devices = absent(f"{_MODULE}.colocated_cpu_devices", _ADVICE)
colocated_python = absent_decorator("jax.experimental.colocated_python", _ADVICE)
colocated_python_class = colocated_python
_exports.add_jax_names(globals())

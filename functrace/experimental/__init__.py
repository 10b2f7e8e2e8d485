"""What JAX keeps under this name and scripts rely on. Here it is as stable as the rest."""

from functrace import _exports
from functrace._contexts import enable_x64
from functrace.experimental import ode
from functrace.transforms.control_flow.callbacks import io_callback

__all__ = ["enable_x64", "io_callback", "ode"]
_exports.add_jax_names(globals())

"""What JAX keeps under this name and scripts rely on. Here it is as stable as the rest."""

from typing import TYPE_CHECKING

from functrace import _exports
from functrace._contexts import enable_x64
from functrace.experimental import ode
from functrace.transforms.control_flow.callbacks import io_callback

if TYPE_CHECKING:  # what loads on first use
    from functrace.experimental import checkify as checkify
    from functrace.experimental import custom_partitioning as custom_partitioning
    from functrace.experimental import jet as jet
    from functrace.experimental import layout as layout
    from functrace.experimental import mesh_utils as mesh_utils
    from functrace.experimental import multihost_utils as multihost_utils
    from functrace.experimental import pjit as pjit
    from functrace.experimental import shard_map as shard_map
    from functrace.experimental import sparse as sparse

__all__ = ["enable_x64", "io_callback", "ode"]
_exports.add_jax_names(globals())

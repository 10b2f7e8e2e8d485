"""Lower-level linear algebra, under the names of `jax.lax.linalg`."""

# ruff: noqa: F403
from functrace import _exports
from functrace.lax._linalg import *

_exports.list_public_names(globals())
_exports.add_jax_names(globals())

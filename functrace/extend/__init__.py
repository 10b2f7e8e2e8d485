"""Ways to extend functrace."""

from functrace import _exports
from functrace.extend import core

__all__ = ["core"]
_exports.add_jax_names(globals())

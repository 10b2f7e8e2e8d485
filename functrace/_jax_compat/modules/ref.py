"""`jax.ref`, for mutable arrays. It can only be imported."""

from functrace._jax_compat.absent import absent
from functrace._jax_compat.modules._src.state.types import AbstractRef as AbstractRef

_ADVICE = "Mutable arrays are not supported: pass state in and out of functions."

Ref = absent("jax.ref.Ref", _ADVICE)
addupdate = absent("jax.ref.addupdate", _ADVICE)
empty_ref = absent("jax.ref.empty_ref", _ADVICE)
free_ref = absent("jax.ref.free_ref", _ADVICE)
freeze = absent("jax.ref.freeze", _ADVICE)
get = absent("jax.ref.get", _ADVICE)
new_ref = absent("jax.ref.new_ref", _ADVICE)
set = absent("jax.ref.set", _ADVICE)
swap = absent("jax.ref.swap", _ADVICE)

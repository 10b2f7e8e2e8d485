"""The type of JAX's mutable arrays, which functrace never makes."""

from functrace._jax_compat.absent import absent

_ADVICE = "Mutable arrays are not supported: pass state in and out of functions."

AbstractRef = absent("jax._src.state.types.AbstractRef", _ADVICE)

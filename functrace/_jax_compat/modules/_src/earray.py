"""Arrays of user-defined element types, which functrace never makes."""

from functrace._jax_compat.absent import absent

EArray = absent("jax._src.earray.EArray")

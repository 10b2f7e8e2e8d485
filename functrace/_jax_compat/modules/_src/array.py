"""`jax._src.array`, which JAX's pickles of arrays name."""
# ruff: noqa: F401

from functrace._jax_compat.pickles import reconstruct_array as _reconstruct_array
from functrace.core.array import ConcreteArray as ArrayImpl

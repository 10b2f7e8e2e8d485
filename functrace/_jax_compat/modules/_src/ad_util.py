"""`jax._src.ad_util`."""
# ruff: noqa: F401

from functrace._jax_compat.derivative_rules import Zero, zeros_like_aval
from functrace._jax_compat.derivative_rules import instantiate_zeros as instantiate
from functrace.primitives.pointwise import stop_gradient as stop_gradient_p
from functrace.transforms.autodiff.symbolic_zeros import SymbolicZero, zero_from_primal

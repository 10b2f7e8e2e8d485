"""`jax._src.dispatch`."""
# ruff: noqa: F401

from functrace import effects_barrier as wait_for_tokens
from functrace._jax_compat.lowering_rules import apply_primitive

"""`jax.interpreters.mlir`: how primitives are compiled."""
# ruff: noqa: F401

from functrace._jax_compat.lowering_rules import (
    LoweringRuleContext,
    ModuleContext,
    emit_python_callback,
    lower_fun,
    register_lowering,
)

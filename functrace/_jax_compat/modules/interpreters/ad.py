"""`jax.interpreters.ad`: the derivative rules of primitives."""
# ruff: noqa: F401

from functrace._jax_compat.derivative_rules import (
    UndefinedPrimal,
    Zero,
    add_tangents,
    defbilinear,
    defjvp,
    defjvp2,
    deflinear,
    deflinear2,
    get_primitive_transpose,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
    zeros_like_aval,
)
from functrace._jax_compat.tracer_kinds import JVPTracer

add_jaxvals = add_tangents

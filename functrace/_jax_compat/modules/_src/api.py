"""`jax._src.api`."""
# ruff: noqa: F401

from functrace import (
    ShapeDtypeStruct,
    block_until_ready,
    device_get,
    device_put,
    disable_jit,
    eval_shape,
    fwd_and_bwd,
    grad,
    hessian,
    jacfwd,
    jacobian,
    jacrev,
    jit,
    jvp,
    linear_transpose,
    linearize,
    make_jaxpr,
    named_scope,
    value_and_grad,
    vjp,
    vmap,
)

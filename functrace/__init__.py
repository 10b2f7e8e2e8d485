"""functrace: grad, vmap and jit for NumPy-style Python, on the CPU and on CUDA."""

from functrace.core.array import Array
from functrace.core.settings import config
from functrace.transforms.abstract import ShapeDtypeStruct, eval_shape, make_jaxpr
from functrace.transforms.custom import custom_jvp, custom_vjp
from functrace.transforms.derivatives import (
    grad,
    jvp,
    linear_transpose,
    linearize,
    value_and_grad,
    vjp,
)
from functrace.transforms.jacobians import hessian, jacfwd, jacrev
from functrace.transforms.jit import jit
from functrace.transforms.vmap import vmap

__version__ = "0.1.0"
jacobian = jacrev

__all__ = [
    "Array",
    "ShapeDtypeStruct",
    "config",
    "custom_jvp",
    "custom_vjp",
    "eval_shape",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "linear_transpose",
    "linearize",
    "make_jaxpr",
    "value_and_grad",
    "vjp",
    "vmap",
]

"""Importing this registers every rule of the control-flow primitives."""

from functrace.transforms.control_flow import (  # noqa: F401
    cond,
    scan,
    scan_transpose,
    while_loop,
    while_transpose,
)
from functrace.transforms.jit import eager_control_flow  # noqa: F401

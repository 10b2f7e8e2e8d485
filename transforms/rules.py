"""Importing this registers the rules that need a transform themselves: those of higher-order
primitives, and the adapters for users' rules.
"""

from functrace.transforms import user_rules  # noqa: F401
from functrace.transforms.autodiff import custom_calls  # noqa: F401
from functrace.transforms.control_flow import (  # noqa: F401
    call,
    cond,
    scan,
    scan_transpose,
    while_loop,
    while_transpose,
)
from functrace.transforms.jit import eager_control_flow  # noqa: F401
from functrace.transforms.sharding import shard_map  # noqa: F401

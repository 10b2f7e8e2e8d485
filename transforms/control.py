"""cond, while and scan, ready to use: importing them from here registers all of their rules."""

from functrace.primitives.control import cond, scan, while_
from functrace.transforms import (  # noqa: F401
    cond_rules,
    eager_control,
    scan_rules,
    scan_transpose,
    while_rules,
    while_transpose,
)

__all__ = ["cond", "scan", "while_"]

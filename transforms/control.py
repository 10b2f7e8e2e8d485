"""cond, while and scan, ready to use: importing them from here registers all of their rules."""

from functrace.primitives.control import cond, scan, while_
from functrace.transforms import eager_control, scan_rules, scan_transpose  # noqa: F401

__all__ = ["cond", "scan", "while_"]

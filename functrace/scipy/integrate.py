"""Integration of samples. For differential equations, see `functrace.experimental.ode`."""

from functrace.numpy import trapezoid

__all__ = ["trapezoid"]

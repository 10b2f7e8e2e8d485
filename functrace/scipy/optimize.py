"""Minimization with SciPy's interface. `functrace.optim.minimize` adds pytrees and bounds."""

from functrace.scipy._optimize import OptimizeResults, minimize

__all__ = ["OptimizeResults", "minimize"]

"""Tools for testing and timing numerical code."""

from functrace.testing._backends import assert_backends_agree
from functrace.testing._timing import Timing, benchmark
from functrace.testing._ulp import assert_ulp, ulp_distance

__all__ = ["Timing", "assert_backends_agree", "assert_ulp", "benchmark", "ulp_distance"]

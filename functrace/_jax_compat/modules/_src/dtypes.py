"""`jax._src.dtypes`."""
# ruff: noqa: F401

from numpy import dtype as DType

from functrace._jax_compat.dtype_facts import supports_inf, to_complex_dtype, to_inexact_dtype
from functrace.core.dtypes import KeyDType as ExtendedDType
from functrace.dtypes import *  # noqa: F403

"""`jax._src.traceback_util`."""
# ruff: noqa: F401

from functrace._jax_compat.tracebacks import api_boundary, include_frame, register_exclusion
from functrace._jax_compat.tracebacks import excluded_paths as _exclude_paths

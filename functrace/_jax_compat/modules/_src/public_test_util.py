"""`jax._src.public_test_util`."""
# ruff: noqa: F401

from functrace._jax_compat.comparisons import check_close
from functrace.test_util import check_grads, check_jvp, check_vjp

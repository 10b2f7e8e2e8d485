"""`jax._src.interpreters.ad`."""

from functrace._jax_compat.derivative_rules import CustomVJPException  # noqa: F401
from functrace._jax_compat.modules.interpreters.ad import *  # noqa: F403

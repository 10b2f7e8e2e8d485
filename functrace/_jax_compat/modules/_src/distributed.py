"""`jax._src.distributed`."""

from functrace._jax_compat.job_state import global_state as global_state

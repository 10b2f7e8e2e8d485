"""`jax.interpreters.pxla`: how XLA's results become arrays. It can only be imported."""

from functrace._jax_compat.absent import absent

global_avals_to_results_handler = absent("jax.interpreters.pxla.global_avals_to_results_handler")
global_result_handlers = absent("jax.interpreters.pxla.global_result_handlers")

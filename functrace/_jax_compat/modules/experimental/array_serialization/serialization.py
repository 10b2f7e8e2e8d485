"""JAX's own checkpoints of sharded arrays. They can only be imported."""

from functrace._jax_compat.absent import absent

_MODULE = "jax.experimental.array_serialization.serialization"
_ADVICE = "Save arrays with functrace.save."

GlobalAsyncCheckpointManager = absent(f"{_MODULE}.GlobalAsyncCheckpointManager", _ADVICE)
GlobalAsyncCheckpointManagerBase = absent(f"{_MODULE}.GlobalAsyncCheckpointManagerBase", _ADVICE)
get_tensorstore_spec = absent(f"{_MODULE}.get_tensorstore_spec", _ADVICE)

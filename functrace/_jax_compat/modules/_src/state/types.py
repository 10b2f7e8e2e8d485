"""`jax._src.state.types`."""

from functrace.core.refs import AbstractRef as AbstractRef

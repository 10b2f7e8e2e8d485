"""`jax.interpreters.batching`: the rules of primitives for vmap."""
# ruff: noqa: F401

from functrace._jax_compat.absent import absent
from functrace._jax_compat.batching_rules import (
    axis_primitive_batchers,
    bdim_at_front,
    broadcast,
    defbroadcasting,
    defreducer,
    defvectorized,
    fancy_primitive_batchers,
    is_vmappable,
    moveaxis,
    not_mapped,
    primitive_batchers,
)
from functrace._jax_compat.tracer_kinds import BatchTracer

NotMapped = type(not_mapped)
register_vmappable = absent(
    "jax.interpreters.batching.register_vmappable", "Register the class as a pytree."
)

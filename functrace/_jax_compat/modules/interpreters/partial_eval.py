"""`jax.interpreters.partial_eval`."""
# ruff: noqa: F401

from functrace._jax_compat.jaxpr.dce import dce_call as dce_jaxpr_call_rule
from functrace._jax_compat.jaxpr.dce import dce_call as dce_jaxpr_closed_call_rule
from functrace._jax_compat.jaxpr.dce import dce_jaxpr, dce_jaxpr_consts, dce_rules
from functrace._jax_compat.jaxpr.partial_eval import (
    PartialVal,
    trace_to_jaxpr_dynamic,
    trace_to_jaxpr_nounits,
)

"""JAX's internal names in `jax.core`."""
# ruff: noqa: F401

from functrace._contexts import ensure_compile_time_eval
from functrace._jax_compat.batching_rules import mapped_aval, unmapped_aval
from functrace._jax_compat.core_names import primal_dtype_to_tangent_dtype, pytype_aval_mappings
from functrace._jax_compat.jaxpr.call_primitives import CallPrimitive
from functrace._jax_compat.jaxpr.evaluation import check_jaxpr, eval_jaxpr
from functrace._jax_compat.jaxpr.ir import (
    Atom,
    DropVar,
    Effect,
    Effects,
    JaxprTypeError,
    gensym,
    jaxprs_in_params,
    new_jaxpr_eqn,
    no_effects,
)
from functrace._jax_compat.jaxpr.user_traces import Trace
from functrace._jax_compat.linear_util import DebugInfo
from functrace._jax_compat.trace_state import (
    concrete_or_error,
    eval_context,
    get_opaque_trace_state,
    is_concrete,
    valid_jaxtype,
)
from functrace._jax_compat.tracer_kinds import find_top_trace
from functrace.core.dimensions import InconclusiveDimensionOperation, max_dim, min_dim
from functrace.core.types import ArrayType as AbstractValue

"""JAX's internal names in `jax.extend.core`."""
# ruff: noqa: F401

from functrace._jax_compat.batching_rules import mapped_aval, unmapped_aval
from functrace._jax_compat.core_names import array_types, primal_dtype_to_tangent_dtype
from functrace._jax_compat.jaxpr.call_primitives import CallPrimitive
from functrace._jax_compat.jaxpr.evaluation import check_jaxpr, jaxpr_as_fun
from functrace._jax_compat.jaxpr.ir import (
    ClosedJaxpr,
    DropVar,
    Effect,
    Effects,
    Jaxpr,
    JaxprEqn,
    JaxprTypeError,
    Literal,
    Var,
    gensym,
    jaxprs_in_params,
    new_jaxpr_eqn,
    no_effects,
    subjaxprs,
)
from functrace._jax_compat.linear_util import DebugInfo
from functrace._jax_compat.trace_state import (
    TraceTag,
    concrete_or_error,
    get_opaque_trace_state,
    set_current_trace,
    take_current_trace,
    valid_jaxtype,
)
from functrace._jax_compat.trace_state import axis_names as unsafe_get_axis_names_DO_NOT_USE
from functrace._jax_compat.trace_state import nonempty_axis_env as nonempty_axis_env_DO_NOT_USE
from functrace._jax_compat.tracer_kinds import find_top_trace
from functrace.core.dimensions import InconclusiveDimensionOperation
from functrace.lax._ordering import Token

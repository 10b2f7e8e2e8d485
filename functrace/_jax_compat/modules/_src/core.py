"""`jax._src.core`."""
# ruff: noqa: F401, F403

from functrace._jax_compat.core_names import physical_aval
from functrace._jax_compat.modules.core import *
from functrace._jax_compat.modules.extend.core import *
from functrace._jax_compat.trace_state import trace_state_clean
from functrace.core import ShapedArray, Tracer
from functrace.core.primitive import Primitive
from functrace.ref import Ref, empty_ref, free_ref, freeze, new_ref
from functrace.transforms.abstract import leaf_type as get_aval
from functrace.transforms.sharding.explicit_axes import typeof

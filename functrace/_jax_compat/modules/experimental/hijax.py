"""`jax.experimental.hijax`, for user-defined types of traced values. It can only be imported."""

from types import SimpleNamespace

from functrace._jax_compat.absent import absent, absent_base, absent_decorator
from functrace._jax_compat.derivative_rules import Zero as Zero
from functrace._jax_compat.derivative_rules import instantiate_zeros as instantiate_zeros
from functrace._jax_compat.derivative_rules import is_undefined_primal as is_undefined_primal
from functrace.core.refs import AbstractRef as AbstractRef
from functrace.core.types import ArrayType

_ADVICE = "Types of your own cannot be traced: register a pytree instead."

AvalMutableQDD = absent("jax.experimental.hijax.AvalMutableQDD", _ADVICE)
AvalQDD = absent("jax.experimental.hijax.AvalQDD", _ADVICE)
HiPspec = absent("jax.experimental.hijax.HiPspec", _ADVICE)
HiType = absent("jax.experimental.hijax.HiType", _ADVICE)
MutableHiType = absent("jax.experimental.hijax.MutableHiType", _ADVICE)
TransformedRef = absent("jax.experimental.hijax.TransformedRef", _ADVICE)
VJPHiPrimitive = absent("jax.experimental.hijax.VJPHiPrimitive", _ADVICE)
HiPrimitive = absent_base("jax.experimental.hijax.HiPrimitive", _ADVICE)
aval_method = absent_decorator("jax.experimental.hijax.aval_method", _ADVICE)
aval_property = absent_decorator("jax.experimental.hijax.aval_property", _ADVICE)
register_hitype = absent_decorator("jax.experimental.hijax.register_hitype", _ADVICE)
control_flow_allowed_effects = SimpleNamespace(
    add_type=absent_decorator("jax.experimental.hijax.control_flow_allowed_effects", _ADVICE)
)
AbstractValue = ShapedArray = ArrayType

"""The custom-derivative transforms, under the module name that JAX also gives them."""

from functrace import _exports
from functrace.transforms.autodiff.closures import closure_convert, custom_gradient
from functrace.transforms.autodiff.custom_rules import custom_jvp, custom_vjp
from functrace.transforms.autodiff.symbolic_zeros import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_vjp_primal_tree_values,
    zero_from_primal,
)

__all__ = [
    "CustomVJPPrimal", "SymbolicZero", "closure_convert", "custom_gradient", "custom_jvp",
    "custom_vjp", "custom_vjp_primal_tree_values", "zero_from_primal",
]  # fmt: skip
_exports.add_jax_names(globals())

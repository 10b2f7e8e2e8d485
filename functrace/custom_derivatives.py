"""The custom-derivative transforms, under the module name that JAX also gives them."""

from functrace import _exports
from functrace.transforms.autodiff.closures import closure_convert, custom_gradient
from functrace.transforms.autodiff.custom_rules import custom_jvp, custom_vjp

__all__ = ["closure_convert", "custom_gradient", "custom_jvp", "custom_vjp"]
_exports.add_jax_names(globals())

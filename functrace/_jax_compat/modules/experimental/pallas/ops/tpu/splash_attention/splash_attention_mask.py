"""The masks of attention for TPUs. They can only be imported."""

from functrace._jax_compat.absent import absent

_MODULE = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask"
_ADVICE = "Pallas kernels are not supported: for attention, use nn.dot_product_attention."

CausalMask = absent(f"{_MODULE}.CausalMask", _ADVICE)
MultiHeadMask = absent(f"{_MODULE}.MultiHeadMask", _ADVICE)
NumpyMask = absent(f"{_MODULE}.NumpyMask", _ADVICE)

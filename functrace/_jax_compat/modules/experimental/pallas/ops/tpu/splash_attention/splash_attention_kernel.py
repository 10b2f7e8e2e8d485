"""Attention for TPUs. It can only be imported."""

from functrace._jax_compat.absent import absent

_MODULE = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel"
_ADVICE = "Pallas kernels are not supported: for attention, use nn.dot_product_attention."

SegmentIds = absent(f"{_MODULE}.SegmentIds", _ADVICE)
make_splash_mha = absent(f"{_MODULE}.make_splash_mha", _ADVICE)

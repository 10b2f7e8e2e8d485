"""Building blocks of neural networks: activations, layers, attention, losses and initializers."""

from functrace._numerics.softmax import logsumexp
from functrace.core import replay as _replay
from functrace.nn import initializers
from functrace.nn._activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_tanh,
    identity,
    leaky_relu,
    log1mexp,
    log_sigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_sign,
    softplus,
    sparse_plus,
    sparse_sigmoid,
    squareplus,
)
from functrace.nn._arrays import (
    log_softmax,
    logmeanexp,
    one_hot,
    scaled_matmul,
    softmax,
    standardize,
)
from functrace.nn._attention import dot_product_attention, flash_attention
from functrace.nn._layers import (
    bias_add,
    conv1d,
    dropout,
    embedding,
    linear,
    swiglu,
    tied_embeddings,
)
from functrace.nn._logits import cross_entropy, sample_logits
from functrace.nn._normalization import batch_norm, layer_norm, rms_norm
from functrace.nn._positions import absolute_position, alibi_bias, rope
from functrace.nn._recurrences import gated_delta_net, selective_scan
from functrace.numpy import tanh

swish, hard_swish = silu, hard_silu

__all__ = [
    "absolute_position",
    "alibi_bias",
    "batch_norm",
    "bias_add",
    "celu",
    "conv1d",
    "cross_entropy",
    "dot_product_attention",
    "dropout",
    "elu",
    "embedding",
    "flash_attention",
    "gated_delta_net",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "identity",
    "initializers",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "mish",
    "one_hot",
    "relu",
    "relu6",
    "rms_norm",
    "rope",
    "sample_logits",
    "scaled_matmul",
    "selective_scan",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "standardize",
    "swiglu",
    "swish",
    "tanh",
    "tied_embeddings",
]
_replay.replay_public_functions(globals())

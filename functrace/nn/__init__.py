"""Building blocks of neural networks: activations, softmax, attention and initializers."""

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
from functrace.numpy import tanh
from functrace.scipy.special import logsumexp

swish, hard_swish = silu, hard_silu

__all__ = [
    "celu",
    "dot_product_attention",
    "elu",
    "flash_attention",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "identity",
    "initializers",
    "leaky_relu",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "mish",
    "one_hot",
    "relu",
    "relu6",
    "scaled_matmul",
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
    "swish",
    "tanh",
]

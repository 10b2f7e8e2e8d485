"""SGD, Adam and AdamW. A learning rate is a number, or a schedule of the steps taken so far."""

from typing import Any

from functrace.core.array import Array
from functrace.optim._base import GradientTransformation, ScalarOrSchedule, chain, identity
from functrace.optim._steps import add_decayed_weights, scale_by_adam, scale_by_learning_rate, trace


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | Array | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent: the update is -learning_rate * t, where t = g + momentum * t."""
    direction = identity() if momentum is None else trace(momentum, nesterov, accumulator_dtype)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-8,
    eps_root: float | Array = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam (Kingma and Ba, 2015): the update is -learning_rate * m / (sqrt(v + eps_root) + eps).

    m and v are running means of the gradient and of its square, with decay rates `b1` and `b2`.
    """
    direction = scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-8,
    eps_root: float | Array = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`adam`, less learning_rate * weight_decay * params where `mask` (see `masked`) is true.

    >>> optimizer, params = adamw(0.1, weight_decay=0.5), {"w": 2.0}
    >>> updates, state = optimizer.update({"w": 3.0}, optimizer.init(params), params)
    >>> print(f"{updates['w']:.2f}")
    -0.20
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )

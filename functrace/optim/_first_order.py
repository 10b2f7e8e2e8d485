"""First-order optimizers. A learning rate is a number, or a schedule of the steps taken so far."""

import functools
from typing import Any

from functrace.core.array import Array
from functrace.optim import _adaptive as adaptive
from functrace.optim._base import GradientTransformation, ScalarOrSchedule, chain, identity
from functrace.optim._steps import add_decayed_weights, scale_by_adam, scale_by_learning_rate, trace

__all__ = [
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "lamb",
    "lion",
    "nadam",
    "nadamw",
    "rmsprop",
    "sgd",
]


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | Array | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent: the update is -learning_rate * t, where t = g + momentum * t.

    g is the gradient, and with no `momentum` t is just g. `nesterov` steps along g + momentum * t
    instead. `accumulator_dtype` is the type in which t is kept.
    """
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
    `learning_rate` is a number or a schedule. `mu_dtype` is the type in which m is kept. With
    `nesterov`, m looks one step ahead, as in `nadam`.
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


nadam = functools.partial(adam, nesterov=True)
nadamw = functools.partial(adamw, nesterov=True)
nadam.__doc__ = "`adam` with Nesterov's momentum: the mean of the gradient looks one step ahead."
nadamw.__doc__ = "`adamw` with Nesterov's momentum: the mean of the gradient looks one step ahead."


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: float | Array = 0.9,
    eps: float | Array = 1e-8,
    initial_scale: float | Array = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | Array | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp: the update is -learning_rate * g / sqrt(v + eps), for a running mean v of g².

    If `centered`, v is the running variance. `momentum` applies after the learning rate. `nesterov`
    is as in `trace`. The other options are those of `scale_by_rms`.
    """
    scaling = adaptive.scale_by_stddev if centered else adaptive.scale_by_rms
    return chain(
        scaling(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        identity() if momentum is None else trace(momentum, nesterov),
    )


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float | Array = 0.1,
    eps: float | Array = 1e-7,
) -> GradientTransformation:
    """AdaGrad: the update is -learning_rate * g / sqrt(s + eps), for the sum s of all g² so far.

    s starts at `initial_accumulator_value`. `learning_rate` is a number or a schedule.
    """
    direction = adaptive.scale_by_rss(initial_accumulator_value, eps)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-8,
) -> GradientTransformation:
    """`adam` with a decaying maximum of |g| + eps in place of the root mean square.

    The mean of g decays at the rate `b1`, and the maximum at `b2`.
    """
    return chain(adaptive.scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


def lion(
    learning_rate: ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> GradientTransformation:
    """Lion: the update is -learning_rate * (sign(b1 m + (1 - b1) g) + weight_decay * params).

    m is a running mean of the gradient g, with decay rate `b2`, kept in `mu_dtype`. `mask` picks
    the parameters that decay, as in `adamw`.
    """
    return chain(
        adaptive.scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-6,
    eps_root: float | Array = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """LAMB: `adamw`, with the update of each leaf scaled to learning_rate times its own norm.

    The arguments are those of `adamw`.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        adaptive.scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )

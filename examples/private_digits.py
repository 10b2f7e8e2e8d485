"""Train a digit classifier with differential privacy, by clipping each example's gradient.

Every step uses all the training images: it clips each gradient to a norm of 1, sums them, and adds
Gaussian noise. Such steps compose to a single Gaussian mechanism, so the (ε, δ) reported is exact
for adding or removing one image, with the number of images taken as public.

That covers the weights of one run, and not the choice of settings. It also assumes ideal noise that
nobody can predict, whereas this comes from a public seed and a generator that is not cryptographic.
"""

import argparse

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import optim

HIDDEN = 32


def noise_for(epsilon, delta, steps):
    """The least standard deviation for which `steps` noisy sums are (ε, δ)-private together.

    They are as telling as one draw from N(0, 1) or N(μ, 1), with μ = √steps / noise (Dong, Roth and
    Su, "Gaussian Differential Privacy", 2022).
    """

    def excess(mu):
        shift = epsilon / mu
        return ndtr(mu / 2 - shift) - np.exp(epsilon + log_ndtr(-mu / 2 - shift)) - delta

    return float(np.sqrt(steps) / brentq(excess, 1e-9, 100 + epsilon))


def initial_params(key):
    init, (first, second) = ft.nn.initializers.lecun_normal(), ft.random.split(key)
    return {"w": init(first, (64, HIDDEN)), "out": init(second, (HIDDEN, 10)), "b": jnp.zeros(10)}


def predict(params, images):
    centred = images - images.mean(axis=-1, keepdims=True)  # uses no other image
    return jnp.tanh(centred @ params["w"]) @ params["out"] + params["b"]


def loss_fn(params, image, label):
    return optim.softmax_cross_entropy_with_integer_labels(predict(params, image), label)


def clipped_gradient(params, image, label):
    grads = ft.grad(loss_fn)(params, image, label)
    return optim.tree.scale(1 / jnp.maximum(optim.tree.norm(grads), 1), grads)


def private_gradient(params, images, labels, noise, key):
    each = ft.vmap(clipped_gradient, (None, 0, 0))(params, images, labels)
    total, unravel = ft.flatten_util.ravel_pytree(ft.tree.map(lambda g: g.sum(axis=0), each))
    return unravel((total + noise * ft.random.normal(key, total.shape)) / len(images))


def train(key, images, labels, steps, noise):
    # More noise calls for shorter steps.
    optimizer = optim.sgd(min(1.0, 0.01 * len(images) / (noise * 2)), momentum=0.5)

    @ft.jit
    def step(params, state, key):
        key, noise_key = ft.random.split(key)
        grads = private_gradient(params, images, labels, noise, noise_key)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(params, updates), state, key

    key, init_key = ft.random.split(key)
    params = initial_params(init_key)
    state = optimizer.init(params)
    for _ in trange(steps, unit="step"):  # showing the training loss would spend privacy too
        params, state, key = step(params, state, key)
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1 or not 0 < options.epsilon < np.inf or not 0 < options.delta < 1:
        parser.error("--steps and --epsilon must be positive, and --delta between 0 and 1")

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    split = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = ft.device_put(split)
    noise = noise_for(options.epsilon, options.delta, options.steps)
    print(f"epsilon {options.epsilon:g} and delta {options.delta:g} need noise of {noise:.2f}")

    params = train(ft.random.key(options.seed), train_images, train_labels, options.steps, noise)
    correct = predict(params, test_images).argmax(axis=1) == test_labels
    print(f"test accuracy: {correct.mean():.3f}")


if __name__ == "__main__":
    main()

"""Train a small dense network on scikit-learn's 8x8 digits, and test it on held-out ones."""

import argparse
import itertools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp

WIDTHS = (64, 256, 128, 10)
BATCH = 64
PIXEL_NOISE = 0.15  # there are few images, so each is disturbed afresh whenever it is shown


def initial_params(key):
    keys, init = ft.random.split(key, len(WIDTHS) - 1), ft.nn.initializers.he_normal()
    shapes = itertools.pairwise(WIDTHS)
    return [{"w": init(key, shape), "b": jnp.zeros(shape[1])} for key, shape in zip(keys, shapes)]


def predict(params, images):
    x = images
    for layer in params[:-1]:
        x = ft.nn.gelu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss_fn(params, images, labels):
    log_probabilities = ft.nn.log_softmax(predict(params, images))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def train(key, images, labels, epochs):
    steps_per_epoch = len(images) // BATCH
    steps = epochs * steps_per_epoch
    schedule = ft.optim.warmup_cosine_decay_schedule(0.0, 5e-3, steps // 20, steps)
    optimizer = ft.optim.adamw(schedule, weight_decay=0.05)

    @ft.jit
    def step(params, state, key, images, labels):
        key, batch_key, noise_key = ft.random.split(key, 3)
        batch = ft.random.randint(batch_key, (BATCH,), 0, len(images))
        noisy = images[batch] + PIXEL_NOISE * ft.random.normal(noise_key, (BATCH, WIDTHS[0]))
        loss, grads = ft.value_and_grad(loss_fn)(params, noisy, labels[batch])
        updates, state = optimizer.update(grads, state, params)
        return ft.optim.apply_updates(params, updates), state, key, loss

    key, init_key = ft.random.split(key)
    params = initial_params(init_key)
    state = optimizer.init(params)
    for _ in (progress := trange(epochs, unit="epoch")):
        for _ in range(steps_per_epoch):
            params, state, key, loss = step(params, state, key, images, labels)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    split = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = ft.device_put(split)
    print(f"training on {len(train_images)} images, on {ft.devices()[0]}")

    params = train(ft.random.key(options.seed), train_images, train_labels, options.epochs)
    correct = predict(params, test_images).argmax(axis=1) == test_labels
    print(f"test accuracy: {correct.mean():.3f}")


if __name__ == "__main__":
    main()

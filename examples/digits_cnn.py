"""Train a convolutional network on scikit-learn's 8x8 digits, and plot its least sure answers."""

import argparse
import itertools

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn

CHANNELS = (1, 32, 32, 64)
POOL_AFTER = (1, 2)  # these layers halve the image, from 8x8 down to 2x2
BATCH, DROPOUT, PIXEL_NOISE = 64, 0.3, 0.1


def initial_params(key):
    """The weights, and the running moments of each layer's batch normalization."""
    *keys, last = ft.random.split(key, len(CHANNELS))
    init = nn.initializers.he_normal()
    layers = [
        {"kernel": init(key, (3, 3, m, n)), "scale": jnp.ones(n), "bias": jnp.zeros(n)}
        for key, (m, n) in zip(keys, itertools.pairwise(CHANNELS))
    ]
    weight = 0.01 * ft.random.normal(last, (10, 2 * 2 * CHANNELS[-1]))
    moments = [(jnp.zeros(n), jnp.ones(n)) for n in CHANNELS[1:]]
    return {"layers": layers, "weight": weight, "bias": jnp.zeros(10)}, moments


def predict(params, moments, images, key=None):
    """Logits and the next running moments. A `key`, for dropout, means training."""
    x, updated, training = images[..., None], [], key is not None
    for index, (layer, running) in enumerate(zip(params["layers"], moments)):
        layout = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(x, layer["kernel"], (1, 1), "SAME", dimension_numbers=layout)
        scale, bias = layer["scale"], layer["bias"]
        x, running = nn.batch_norm(x, scale, bias, running, training=training, axis=-1)
        x = nn.relu(x)
        if index in POOL_AFTER:
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        updated.append(running)
    x = nn.dropout(key, x.reshape(len(x), -1), DROPOUT, training=training)
    return nn.linear(x, params["weight"], params["bias"]), updated


def loss_fn(params, moments, images, labels, key):
    logits, moments = predict(params, moments, images, key)
    return nn.cross_entropy(logits, labels).mean(), moments


def train(key, images, labels, epochs):
    steps_per_epoch = len(images) // BATCH
    steps = epochs * steps_per_epoch
    schedule = ft.optim.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 10, steps)
    optimizer = ft.optim.adamw(schedule, weight_decay=0.05)

    @ft.jit
    def step(params, moments, state, key, images, labels):
        key, batch_key, noise_key, dropout_key = ft.random.split(key, 4)
        batch = ft.random.randint(batch_key, (BATCH,), 0, len(images))
        noisy = images[batch] + PIXEL_NOISE * ft.random.normal(noise_key, (BATCH, 8, 8))
        gradient = ft.value_and_grad(loss_fn, has_aux=True)
        (loss, moments), grads = gradient(params, moments, noisy, labels[batch], dropout_key)
        updates, state = optimizer.update(grads, state, params)
        return ft.optim.apply_updates(params, updates), moments, state, key, loss

    key, init_key = ft.random.split(key)
    params, moments = initial_params(init_key)
    state = optimizer.init(params)
    for _ in (progress := trange(epochs, unit="epoch")):
        for _ in range(steps_per_epoch):
            params, moments, state, key, loss = step(params, moments, state, key, images, labels)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params, moments


def plot_hardest(path, images, labels, logits):
    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle("The hardest test images: label → answer")
    hardest = jnp.argsort(-nn.cross_entropy(logits, labels))
    for axes, index in zip(figure.subplots(2, 8).flat, hardest.tolist()):
        label, answer = labels[index], logits[index].argmax()
        axes.imshow(np.asarray(images[index]), cmap="gray_r")
        axes.set_title(f"{label} → {answer}", color="black" if label == answer else "red")
        axes.set(xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--plot", default="digits_cnn.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target
    split = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = ft.device_put(split)
    print(f"training on {len(train_images)} images, on {ft.devices()[0]}")

    params, moments = train(ft.random.key(options.seed), train_images, train_labels, options.epochs)
    logits, _ = ft.jit(predict)(params, moments, test_images)
    plot_hardest(options.plot, test_images, test_labels, logits)
    print(f"test accuracy: {(logits.argmax(axis=1) == test_labels).mean():.3f}")


if __name__ == "__main__":
    main()

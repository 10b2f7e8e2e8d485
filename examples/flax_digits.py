"""Train a Flax NNX vision transformer on 8x8 digits, with Orbax checkpoints that it resumes from.

This is an ordinary JAX program: run it with `python -m functrace examples/flax_digits.py`. Stop it
at any time, or ask for more epochs, and the next run goes on from the last checkpoint.

The images install with scikit-learn. They are from Alpaydin and Kaynak (1998), Optical Recognition
of Handwritten Digits, UCI Machine Learning Repository (CC BY 4.0).
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

WIDTH, HEADS, LAYERS = 48, 4, 2
PATCH, STRIDE = 4, 2
BATCH = 64
PIXEL_NOISE = 0.15  # there are few images, so each is disturbed afresh whenever it is shown
SAVE_EVERY = 5  # epochs


class Block(nnx.Module):
    def __init__(self, rngs):
        self.before_attention = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x):
        x = x + self.attention(self.before_attention(x))
        return x + self.mlp(x)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Conv(1, WIDTH, (PATCH, PATCH), STRIDE, padding="VALID", rngs=rngs)
        patches = ((8 - PATCH) // STRIDE + 1) ** 2
        self.positions = nnx.Param(0.5 * rngs.normal((patches, WIDTH)))
        self.blocks = nnx.Sequential(*[Block(rngs) for _ in range(LAYERS)])
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, images):
        tokens = self.embed(images[..., None]).reshape(len(images), -1, WIDTH)
        return self.head(self.blocks(tokens + self.positions).mean(axis=1))


def loss_fn(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_epoch(model, optimizer, key, images, labels):
    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0))
    def steps(state, images, labels):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(loss_fn)(model, images, labels)
        optimizer.update(model, grads)
        return state, loss

    order_key, noise_key = jax.random.split(key)
    batches = jax.random.choice(order_key, len(images), (len(images) // BATCH, BATCH), False)
    noise = PIXEL_NOISE * jax.random.normal(noise_key, (*batches.shape, 8, 8))
    return steps((model, optimizer), images[batches] + noise, labels[batches])[1].mean()


@nnx.jit
def evaluate(model, images, labels):
    return loss_fn(model, images, labels), jnp.mean(model(images).argmax(axis=1) == labels)


def plot_history(path, history, resumed):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, errors = figure.subplots(1, 2)
    epochs, (train_loss, test_loss, accuracy) = range(1, len(history) + 1), np.transpose(history)
    losses.semilogy(epochs, train_loss, label="training images, with noise")
    losses.semilogy(epochs, test_loss, label="held-out images")
    losses.set(xlabel="epoch", ylabel="cross-entropy")
    errors.plot(epochs, 100 * (1 - accuracy), color="C1")
    errors.set(xlabel="epoch", ylabel="held-out images misread (%)", ylim=(0, 20))
    for axes in (losses, errors) if resumed else ():
        axes.axvline(resumed, color="gray", linestyle=":", label="resumed")
    losses.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40, help="in all, over this and past runs")
    parser.add_argument("--checkpoints", type=pathlib.Path, default="flax_digits_checkpoints")
    parser.add_argument("--plot", default="flax_digits.png")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target
    split = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = jax.device_put(split)
    print(f"training on {len(train_images)} images, with {jax.__name__} on {jax.devices()[0]}")

    # The schedule and the keys do not depend on --epochs, so resuming changes no result.
    schedule = optax.warmup_exponential_decay_schedule(0.0, 3e-3, 50, 300, 0.4)
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    trained, history = (model, optimizer), []
    keeping = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(options.checkpoints.resolve(), options=keeping) as manager:
        if resumed := manager.latest_step() or 0:
            wanted = ocp.args.Composite(
                state=ocp.args.StandardRestore(nnx.state(trained)), history=ocp.args.JsonRestore()
            )
            saved = manager.restore(resumed, args=wanted)
            nnx.update(trained, saved.state)
            history = saved.history
            print(f"resumed after epoch {resumed}")
        for epoch in (progress := trange(resumed + 1, options.epochs + 1, unit="epoch")):
            loss = train_epoch(*trained, jax.random.key(epoch), train_images, train_labels)
            history.append([float(x) for x in (loss, *evaluate(model, test_images, test_labels))])
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if epoch % SAVE_EVERY == 0 or epoch == options.epochs:
                state, log = (
                    ocp.args.StandardSave(nnx.state(trained)),
                    ocp.args.JsonSave(history[:]),
                )
                manager.save(epoch, args=ocp.args.Composite(state=state, history=log))

    plot_history(options.plot, history, resumed)
    print(f"test accuracy: {history[-1][2]:.3f}")


if __name__ == "__main__":
    main()

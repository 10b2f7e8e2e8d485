"""Training steps for a mesh, in JAX's API. Only their inputs have shardings.

A workload is a function of the mesh's axes. It returns `step(state, batch) -> (state, loss)`, a
function that makes the first state and a batch, and a function from a leaf's path to its spec.
"""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

WORKLOADS = {}
# How each kind of parallelism cuts n devices into the axes "data" and "model".
MESHES = {
    "data": lambda n: (n, 1),
    "full": lambda n: (n, 1),
    "tensor": lambda n: (1, n),
    "full+tensor": lambda n: (n // (across := min(n // 2, 8)), across),
}


def workload(*kinds):
    def add(build):
        for kind in kinds:
            WORKLOADS[f"{build.__name__}/{kind}"] = functools.partial(build, kind)
        return build

    return add


def normals(shapes):
    leaves, tree = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
    keys = jax.random.split(jax.random.key(0), len(leaves))
    draws = (jax.random.normal(key, x) / math.sqrt(max(x)) for key, x in zip(keys, leaves))
    return tree.unflatten(draws)


def training(loss, params, batch, kind, model_axes, stacked=False):
    """`model_axes` has, by the end of a weight's path, its axis that tensor parallelism splits."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    def spec(path, shape, sizes):
        if path.startswith("1"):
            return P("data")
        entries = [None] * len(shape)
        axis = next((axis for end, axis in model_axes.items() if path.endswith(end)), None)
        if "tensor" in kind and axis is not None:
            entries[axis] = "model"
        first = int(stacked and "layers" in path)
        free = [k for k in range(first, len(shape)) if not entries[k] and shape[k] % sizes[0] == 0]
        if "full" in kind and free:
            entries[max(free, key=shape.__getitem__)] = "data"
        return P(*entries)

    return step, lambda: (((first := params()), optimizer.init(first)), batch()), spec


def norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def _transformer(kind, stacked, fused=False, layers=4, width=256, heads=8, length=128, batch=16):
    vocabulary, depth = 2048, width // heads
    layer = {"first": (width,), "second": (width,), "out": (width, width)}
    layer |= {"qkv": (width, 3 * width)} if fused else dict.fromkeys("qkv", (width, width))
    layer |= {"up": (width, 4 * width), "down": (4 * width, width)}
    stack = {name: (layers, *x) for name, x in layer.items()} if stacked else [layer] * layers
    shapes = {"table": (vocabulary, width), "places": (length, width), "last": (width,)}

    def block(x, w):
        h = norm(x, w["first"])
        parts = jnp.split(h @ w["qkv"], 3, -1) if fused else (h @ w[name] for name in "qkv")
        q, k, v = (part.reshape(*x.shape[:2], heads, depth) for part in parts)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
        return x + jax.nn.gelu(norm(x, w["second"]) @ w["up"]) @ w["down"]

    def loss(params, tokens):
        x = params["table"][tokens[:, :-1]] + params["places"]
        if stacked:
            x, _ = jax.lax.scan(
                jax.checkpoint(lambda x, w: (block(x, w), None)), x, params["layers"]
            )
        else:
            x = functools.reduce(block, params["layers"], x)
        logits = norm(x, params["last"]) @ params["table"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = lambda: jax.random.randint(jax.random.key(1), (batch, length + 1), 0, vocabulary)
    axes = {"/q": -1, "/k": -1, "/v": -1, "qkv": -1, "out": -2, "up": -1, "down": -2, "table": 0}
    return training(loss, lambda: normals(shapes | {"layers": stack}), tokens, kind, axes, stacked)


@workload(*MESHES)
def transformer(kind, **sizes):
    """A causal language model of 3.7M weights with a tied table, on 16 times 128 tokens."""
    return _transformer(kind, stacked=False, **sizes)


@workload(*MESHES)
def scanned_transformer(kind):
    """The same, as a scan over checkpointed layers."""
    return _transformer(kind, stacked=True)


@workload("tensor")
def fused_transformer(kind):
    """One matrix makes queries, keys and values, so its blocks do not line up with the heads."""
    return _transformer(kind, stacked=False, fused=True)


@workload("data", "full", "full+tensor")
def flax_transformer(kind):
    """Flax's own layers, with biases and dropout."""
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(1024, 128)(tokens)
            for _ in range(2):
                attention = nn.MultiHeadDotProductAttention(
                    8, dropout_rate=0.1, deterministic=False
                )
                x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
                h = nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
                x += nn.Dropout(0.1, deterministic=False)(h)
            return nn.Dense(1024, name="head")(nn.LayerNorm()(x))

    def loss(params, tokens):
        logits = Model().apply(params, tokens[:, :-1], rngs={"dropout": jax.random.key(2)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = lambda: jax.random.randint(jax.random.key(1), (32, 65), 0, 1024)
    axes = {f"{name}/kernel": 1 for name in ("query", "key", "value", "Dense_1", "Dense_3", "head")}
    axes |= {f"{name}/kernel": 0 for name in ("out", "Dense_0", "Dense_2")}
    return training(loss, lambda: Model().init(jax.random.key(0), tokens()), tokens, kind, axes)


@workload("data", "full", "tensor")
def cnn(kind):
    """Strided convolutions with batch normalization and pooling."""
    shapes = {"a": (3, 3, 3, 32), "b": (3, 3, 32, 64), "c": (3, 3, 64, 64), "head": (64, 10)}

    def loss(params, images):
        x = images
        for name, stride in ("a", 1), ("b", 2), ("c", 1):
            axes = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(
                x, params[name], (stride,) * 2, "SAME", dimension_numbers=axes
            )
            x = jax.nn.relu((x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return -jax.nn.log_softmax(x.mean((1, 2)) @ params["head"])[:, 0].mean()

    images = lambda: jax.random.normal(jax.random.key(1), (32, 32, 32, 3))
    return training(
        loss, lambda: normals(shapes), images, kind, {"a": 3, "b": 2, "c": 3, "head": 0}
    )


@workload("data", "full")
def experts(kind):
    """A mixture of 8 experts with a capacity. Under full sharding each device has two of them."""
    shapes = {"router": (128, 8), "up": (8, 128, 512), "down": (8, 512, 128)}

    def loss(params, x):
        gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ params["router"]), 1)
        picks = jax.nn.one_hot(chosen[..., 0], 8)
        slots = jax.nn.one_hot((jnp.cumsum(picks, 1) * picks - 1).astype(int), 16)
        inputs = jnp.einsum("gsec,gsd->egcd", slots, x)
        hidden = jax.nn.relu(jnp.einsum("egcd,edf->egcf", inputs, params["up"]))
        outputs = jnp.einsum("egcf,efd->egcd", hidden, params["down"])
        return jnp.mean((gates * jnp.einsum("gsec,egcd->gsd", slots, outputs) - x) ** 2)

    batch = lambda: jax.random.normal(jax.random.key(1), (8, 64, 128))
    step, start, spec = training(loss, lambda: normals(shapes), batch, "data", {})
    by_expert = lambda path, shape, sizes: P("data") if len(shape) == 3 else P()
    return step, start, by_expert if kind == "full" else spec


@workload("data", "full")
def lstm(kind):
    """A scan over 32 steps, whose transpose accumulates the weights' gradients."""

    def loss(w, sequences):
        def cell(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], 1) @ w["w"] + w["b"], 4, 1)
            memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return ((h := jax.nn.sigmoid(o) * jnp.tanh(memory)), memory), h

        start = (jnp.zeros((len(sequences), 128)),) * 2
        return jnp.mean((jax.lax.scan(cell, start, sequences.swapaxes(0, 1))[1] - 1) ** 2)

    batch = lambda: jax.random.normal(jax.random.key(1), (64, 32, 64))
    return training(loss, lambda: normals({"w": (192, 512), "b": (512,)}), batch, kind, {})


@workload("data")
def stencil(kind):
    """Ten steps of heat flow with fixed borders, and of a periodic wave, on split rows."""

    def step(fields, source):
        def advance(fields, _):
            u, v = fields
            u = u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)
            wide = jnp.pad(source * u, 1)
            v += 0.1 * (
                jnp.roll(v, 1, 0) + jnp.roll(v, -1, 0) - 2 * v + wide[2:, 2:] - wide[:-2, :-2]
            )
            return (u, v), None

        fields, _ = jax.lax.scan(advance, fields, length=10)
        return fields, jnp.mean(fields[1] ** 2)

    start = lambda: (tuple(x := normals([(512, 512)] * 3))[:2], x[2])
    return step, start, lambda path, shape, sizes: P("data")


def prepared(name, devices, **sizes):
    """The step, a function that makes its arguments, and their shardings."""
    shape = MESHES[name.split("/")[1]](devices if isinstance(devices, int) else len(devices))
    names, types = ("data", "model"), (jax.sharding.AxisType.Auto,) * 2
    if isinstance(devices, int):
        mesh = jax.sharding.AbstractMesh(shape, names, types)
    else:
        mesh = jax.make_mesh(shape, names, types, devices=devices)
    step, start, spec = WORKLOADS[name](**sizes)

    def sharding(path, leaf):
        path = jax.tree_util.keystr(path, simple=True, separator="/")
        return jax.sharding.NamedSharding(mesh, spec(path, leaf.shape, shape))

    return step, start, jax.tree.map_with_path(sharding, jax.eval_shape(start))

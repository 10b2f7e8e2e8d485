"""Train a character-level transformer on a text file, and sample from it with a KV cache.

The model has rotary positions, RMSNorm, SwiGLU and grouped attention. By default it reads the
reference manual that comes with Python.
"""

import argparse
import math
import pathlib
import pydoc_data.topics
import re
import unicodedata
import zlib

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import nn

LAYERS, WIDTH, HIDDEN = 3, 128, 256
HEADS, KEY_HEADS, HEAD_WIDTH = 4, 2, 32
CONTEXT, BATCH = 64, 32
SAVE_EVERY = 200


def read_text(path=None, encoding=None):
    """The text of a file, which by default is UTF-8 with or without a mark."""
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    remedy = "If it is plain text, name its encoding, as in --encoding cp1252 or utf-16."
    try:
        text = pathlib.Path(path).read_text(encoding=encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read {path}: {error}. {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters. {remedy}")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


def tokenize(text):
    """The alphabet, and the text's tokens in a part to train on and a tenth to test on."""
    if len(text) < (least := 10 * (CONTEXT + 1)):
        raise ValueError(f"The text has {len(text)} characters, and {least} are needed.")
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    tokens, cut = jnp.asarray(tokens, jnp.int32), len(text) - len(text) // 10
    return "".join(map(chr, codes)), tokens[:cut], tokens[cut:]


def random_batch(key, tokens, size=BATCH):
    """Windows of CONTEXT tokens, each with the one that follows."""
    starts = ft.random.randint(key, (size, 1), 0, len(tokens) - CONTEXT)
    return tokens[starts + jnp.arange(CONTEXT + 1)]


def initial_params(key, alphabet_size):
    keys = iter(ft.random.split(key, 1 + 5 * LAYERS))
    matrix = lambda *shape: ft.random.normal(next(keys), shape) * 0.5 / math.sqrt(shape[1])
    layer = lambda: {
        "attention_scale": jnp.ones(WIDTH),
        "qkv": matrix((HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, WIDTH),
        "out": matrix(WIDTH, HEADS * HEAD_WIDTH),
        "mlp_scale": jnp.ones(WIDTH),
        "gate": matrix(HIDDEN, WIDTH),
        "up": matrix(HIDDEN, WIDTH),
        "down": matrix(WIDTH, HIDDEN),
    }
    layers = [layer() for _ in range(LAYERS)]
    return {"table": matrix(alphabet_size, WIDTH), "layers": layers, "scale": jnp.ones(WIDTH)}


def attend(layer, x, cache, position):
    heads = nn.linear(x, layer["qkv"]).reshape(*x.shape[:2], -1, HEAD_WIDTH)
    q, k, v = jnp.split(heads, [HEADS, HEADS + KEY_HEADS], axis=2)
    q, k = nn.rope(q, position), nn.rope(k, position)
    if cache is None:
        mixed = nn.dot_product_attention(q, k, v, is_causal=True)
    else:  # the cache is a ring that holds the last CONTEXT keys and values
        cache = [old.at[:, position % CONTEXT].set(new[:, 0]) for old, new in zip(cache, (k, v))]
        mixed = nn.dot_product_attention(q, *cache, mask=jnp.arange(CONTEXT) <= position)
    return nn.linear(mixed.reshape(*x.shape[:2], -1), layer["out"]), cache


def predict(params, tokens, caches=None, position=None):
    """Logits for (batch, time) tokens. With `caches`, time is 1 and the token is at `position`."""
    x, updated = nn.embedding(params["table"], tokens), []
    for layer, cache in zip(params["layers"], caches or [None] * LAYERS):
        mixed, cache = attend(layer, nn.rms_norm(x, layer["attention_scale"]), cache, position)
        x = x + mixed
        h = nn.rms_norm(x, layer["mlp_scale"])
        h = nn.swiglu(nn.linear(h, layer["gate"]), nn.linear(h, layer["up"]))
        x = x + nn.linear(h, layer["down"])
        updated.append(cache)
    return nn.tied_embeddings(nn.rms_norm(x, params["scale"]), params["table"]), updated


def loss_fn(params, batch):
    return nn.cross_entropy(predict(params, batch[:, :-1])[0], batch[:, 1:]).mean()


def make_optimizer(steps):
    schedule = ft.optim.warmup_cosine_decay_schedule(0.0, 5e-3, steps // 20, steps, 2e-4)
    matrices = lambda params: ft.tree.map(lambda p: p.ndim == 2, params)
    adamw = ft.optim.adamw(schedule, b2=0.99, weight_decay=0.1, mask=matrices)
    return ft.optim.chain(ft.optim.clip_by_global_norm(1.0), adamw)


def train(run, optimizer, tokens, until, checkpoint):
    """Advance `run`, which holds all that a resumed run needs, to the step `until`."""

    @ft.jit
    def step(run, tokens):
        batch = random_batch(ft.random.fold_in(run["key"], run["step"]), tokens)
        loss, grads = ft.value_and_grad(loss_fn)(run["params"], batch)
        updates, state = optimizer.update(grads, run["state"], run["params"])
        params = ft.optim.apply_updates(run["params"], updates)
        losses = run["losses"].at[run["step"]].set(loss)
        return run | {"params": params, "state": state, "step": run["step"] + 1, "losses": losses}

    for index in (progress := trange(int(run["step"]), until, unit="step")):
        run = step(run, tokens)
        if index % 20 == 0:
            progress.set_postfix(loss=f"{run['losses'][index]:.3f}", refresh=False)
        if (index + 1) % SAVE_EVERY == 0 or index + 1 == until:
            ft.save(checkpoint, run)
    return run


@ft.jit(static_argnames="length")
def generate(params, key, prompt, length, temperature):
    """`prompt`, and `length` more tokens."""

    def step(position, carry):
        tokens, caches = carry
        logits, caches = predict(params, tokens[position].reshape(1, 1), caches, position)
        draw = ft.random.fold_in(key, position)
        token = nn.sample_logits(draw, logits[0, 0], temperature=temperature, top_p=0.95)
        token = jnp.where(position + 1 < len(prompt), tokens[position + 1], token)
        return tokens.at[position + 1].set(token), caches

    caches = [[jnp.zeros((1, CONTEXT, KEY_HEADS, HEAD_WIDTH))] * 2] * LAYERS
    start = jnp.pad(prompt, (0, length)), caches
    return ft.lax.fori_loop(0, len(prompt) + length - 1, step, start)[0]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a text file")
    parser.add_argument("--encoding", help="of the file, if it is not UTF-8")
    parser.add_argument("--steps", type=int, default=1000, help="the length of the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    parser.add_argument("--checkpoint", default="char_transformer.safetensors")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--prompt", help="by default, the first word of the text")
    parser.add_argument("--length", type=int, default=400, help="how many characters to sample")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--plot", default="char_transformer.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1 or options.length < 0 or not options.temperature >= 0:
        parser.error("--steps must be positive, and --length and --temperature not negative")
    return parser, options


def starting_point(options, text, alphabet, optimizer):
    key, init_key = ft.random.split(ft.random.key(options.seed))
    params, checksum = initial_params(init_key, len(alphabet)), zlib.crc32(text.encode())
    run = {"params": params, "state": optimizer.init(params), "key": key, "step": jnp.int32(0)}
    run |= {"losses": jnp.full(options.steps, jnp.nan), "checksum": jnp.uint32(checksum)}
    if options.resume:
        saved = ft.load(options.checkpoint)
        if saved.get("checksum") != run["checksum"] or len(saved["losses"]) != options.steps:
            raise ValueError(f"{options.checkpoint} is of a run with another text or --steps.")
        run = ft.load(options.checkpoint, like=run)
    return run


def main():
    parser, options = parse_options()
    ft.config.update("deterministic", True)  # so that a GPU, too, resumes bit for bit
    optimizer = make_optimizer(options.steps)
    try:
        text = read_text(options.text, options.encoding)
        alphabet, train_tokens, test_tokens = tokenize(text)
        prompt = options.prompt or re.match(r"\s*\S*", text)[0][:CONTEXT]
        if unknown := set(prompt) - set(alphabet):
            raise ValueError(f"--prompt has characters that the text lacks: {sorted(unknown)}")
        run = starting_point(options, text, alphabet, optimizer)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(text)} characters, {len(alphabet)} distinct, on {ft.devices()[0]}")

    until = options.steps if options.stop_at is None else min(options.stop_at, options.steps)
    run = train(run, optimizer, train_tokens, until, options.checkpoint)
    figure = Figure()
    figure.add_subplot(xlabel="step", ylabel="bits per character").plot(run["losses"] / math.log(2))
    figure.savefig(options.plot)

    key, tokens = ft.random.key(options.seed), jnp.array([alphabet.index(c) for c in prompt])
    tokens = generate(run["params"], key, tokens, options.length, options.temperature)
    print("".join(alphabet[token] for token in tokens.tolist()))
    loss = ft.jit(loss_fn)(run["params"], random_batch(key, test_tokens, 8 * BATCH))
    print(f"held-out bits per character: {loss / math.log(2):.3f}")


if __name__ == "__main__":
    main()

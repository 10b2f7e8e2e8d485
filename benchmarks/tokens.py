"""Tokens a second of examples/gpt2.py on the CPU, beside PyTorch and as a share of bandwidth.

    python benchmarks/tokens.py
    python benchmarks/tokens.py --libs functrace --formats int8 --layers 2

The model has the sizes of GPT-2 small and random weights. Each token reads every matrix once, so
the time is that of memory: the bandwidth is the better of two plain passes over a gigabyte.
"""

import argparse
import importlib
import json
import pathlib
import statistics
import sys
import tempfile
import time

import numpy as np

import functrace as ft
import functrace.numpy as jnp

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
gpt2 = importlib.import_module("gpt2")

WIDTH, HEADS, VOCABULARY, CONTEXT = 768, 12, 50257, 128
DENSE = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
FORMATS = ["float32", "bfloat16", "int8"]


def random_weights(layers):
    """With the names and layouts of the published file."""
    pool = (np.random.default_rng(0).random(VOCABULARY * WIDTH, np.float32) - 0.5) * 0.07
    draw = lambda *shape: pool[: np.prod(shape)].reshape(shape)
    weights = {"wte.weight": draw(VOCABULARY, WIDTH), "wpe.weight": draw(CONTEXT, WIDTH)}
    for name in "ln_f", *(f"h.{n}.ln_{k}" for n in range(layers) for k in (1, 2)):
        weights |= {f"{name}.weight": 1 + draw(WIDTH), f"{name}.bias": draw(WIDTH)}
    for n in range(layers):
        for name, (inputs, outputs) in DENSE.items():
            weights[f"h.{n}.{name}.weight"] = draw(inputs * WIDTH, outputs * WIDTH)
            weights[f"h.{n}.{name}.bias"] = draw(outputs * WIDTH)
    return weights


def ours(folder, format):
    """A function from a token and its position to the next token, and the bytes that it reads."""
    model, weights = gpt2.load_model(folder, 8 if format == "int8" else None)
    if format == "bfloat16":
        weights = {
            name: x.astype(jnp.bfloat16) if x.ndim == 2 else x for name, x in weights.items()
        }
        weights["wpe.weight"] = weights["wpe.weight"].astype(jnp.float32)
    weights = ft.jit(lambda tree: ft.tree.map(jnp.copy, tree))(weights)  # transposes are views
    caches, key = gpt2.empty_caches(model, weights, CONTEXT), ft.random.key(0)

    def step(token, position):
        nonlocal caches
        tokens = jnp.array([token])
        token, caches = gpt2.next_token(model, weights, tokens, caches, position, key, 0.0)
        return token.item()

    return step, sum(x.nbytes for x in ft.tree.leaves(weights))


def pytorch(weights, layers, format):
    """The same, eagerly. Its 8 bits are those of dynamic quantization, for activations too."""
    import torch
    from torch.nn import functional

    dtype = torch.bfloat16 if format == "bfloat16" else torch.float32
    w = {
        name: torch.tensor(x.T if name[0] == "h" else x).to(dtype).contiguous()
        for name, x in weights.items()
    }
    w["wte.bias"] = None

    def linear(name):
        matrix, bias = w[f"{name}.weight"], w[f"{name}.bias"]
        if format != "int8":
            return lambda x: functional.linear(x, matrix, bias)
        codes = torch.quantize_per_tensor(matrix, float(matrix.abs().max()) / 127, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(codes, bias)
        return lambda x: torch.ops.quantized.linear_dynamic(x, packed, True)

    dense = [[linear(f"h.{n}.{name}") for name in DENSE] for n in range(layers)]
    logits, caches = (
        linear("wte"),
        torch.zeros(layers, 2, 1, HEADS, CONTEXT, WIDTH // HEADS).to(dtype),
    )
    norm = lambda name, x: functional.layer_norm(x, [WIDTH], w[f"{name}.weight"], w[f"{name}.bias"])

    @torch.no_grad()
    def step(token, position):
        x = (w["wte.weight"][token] + w["wpe.weight"][position])[None]
        for n, (heads, mix, up, down) in enumerate(dense):
            both = heads(norm(f"h.{n}.ln_1", x)).view(3, 1, HEADS, 1, -1)
            caches[n, :, :, :, position : position + 1] = both[1:]
            mixed = functional.scaled_dot_product_attention(
                both[0], *caches[n, :, :, :, : position + 1]
            )
            x = x + mix(mixed.reshape(1, WIDTH))
            x = x + down(functional.gelu(up(norm(f"h.{n}.ln_2", x)), approximate="tanh"))
        return int(logits(norm("ln_f", x)).argmax())

    return step


def decode(step, count):
    """The median seconds for a token, and the tokens."""
    tokens, times = [1], []
    for position in range(count):
        start = time.perf_counter()
        tokens.append(step(tokens[-1], position))
        times.append(time.perf_counter() - start)
    return statistics.median(times), tokens


def bandwidth():
    """Bytes a second."""
    x, times = ft.jit(lambda x: jnp.full((1 << 18, 1 << 10), x))(1.0), []
    for read in [ft.jit(lambda x: x.sum(1))] * 4 + [lambda x: np.asarray(x) @ np.asarray(x)[0]] * 3:
        start = time.perf_counter()
        read(x)
        times.append(time.perf_counter() - start)
    return x.nbytes / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--libs", default="functrace,torch")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=40, choices=range(3, CONTEXT), metavar="N")
    options = parser.parse_args()
    ft.config.update("device", "cpu")
    weights, formats, decoded = random_weights(options.layers), options.formats.split(","), {}
    if "functrace" in options.libs:
        peak = bandwidth()
        print(f"{ft.config.num_threads} threads read {peak / 1e9:.0f} GB/s")
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            sizes = {"n_layer": options.layers, "n_head": HEADS, "layer_norm_epsilon": 1e-5}
            (folder / "config.json").write_text(json.dumps(sizes))
            ft.save(folder / "model.safetensors", weights)
            for format in formats:
                step, size = ours(folder, format)
                seconds, decoded[format] = decode(step, options.tokens)
                share = f"{size / 1e6:.0f} MB at {size / seconds / peak:.0%} of the bandwidth"
                print(f"functrace {format:9}{1 / seconds:7.1f} tokens/s, {share}", flush=True)
    for format in formats * ("torch" in options.libs):
        seconds, tokens = decode(pytorch(weights, options.layers, format), options.tokens)
        note = f", the same tokens: {tokens == decoded[format]}" if format in decoded else ""
        print(f"PyTorch   {format:9}{1 / seconds:7.1f} tokens/s{note}", flush=True)


if __name__ == "__main__":
    main()

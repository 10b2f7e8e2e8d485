"""Continue a text with GPT-2, from its published weights, optionally in 4 or 8 bits."""

import argparse
import json
import pathlib
import time
from typing import NamedTuple

import huggingface_hub
from tokenizers import Tokenizer
from tqdm import trange

import functrace as ft
import functrace.numpy as jnp
from functrace import nn, quant

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# Options of the architecture that the published models leave as they are, and this code assumes.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
GROUP = 32  # this many quantized weights share a scale


class Model(NamedTuple):
    """What is fixed when the model is compiled."""

    layers: int
    heads: int
    epsilon: float
    bits: int | None


def find_folder(name):
    """`name` if it is a folder, else a download of the Hugging Face model of that name."""
    folder = pathlib.Path(name)
    if not folder.is_dir():
        for file in FILES:
            folder = pathlib.Path(huggingface_hub.hf_hub_download(name, file)).parent
    if missing := [file for file in FILES if not (folder / file).exists()]:
        raise ValueError(f"The folder lacks {' and '.join(missing)}.")
    return folder


def load_model(folder, bits=None):
    config = json.loads((folder / "config.json").read_bytes())
    for option, value in ASSUMED.items():
        if config.get(option, value) != value:
            raise ValueError(f"The model has {option} = {config[option]!r}, and not {value!r}.")
    pack = ft.jit(lambda matrix, bits: quant.quantize(matrix, GROUP, bits), static_argnums=1)
    weights = {}
    for name, x in ft.load(folder / "model.safetensors").items():
        name, x = name.removeprefix("transformer."), x.astype(jnp.float32)
        if name == "wte.weight":  # the logits come straight from this table, so it keeps 8 bits
            weights[name] = pack(x, 8) if bits else x
        elif name.startswith("h.") and x.ndim == 2:  # stored as (inputs, outputs)
            weights[name] = pack(x.T, bits) if bits else x.T
        elif name == "wpe.weight" or x.ndim == 1:
            weights[name] = x
    return Model(config["n_layer"], config["n_head"], config["layer_norm_epsilon"], bits), weights


def empty_caches(model, weights, length):
    """Room for the keys and values of `length` tokens in each layer."""
    shape = (length, model.heads, weights["wpe.weight"].shape[1] // model.heads)
    return [[jnp.zeros(shape), jnp.zeros(shape)] for _ in range(model.layers)]


def product(x, matrix, bits):
    if bits is None:
        return nn.linear(x, matrix)
    return quant.quantized_matmul(x, *matrix, group_size=GROUP, bits=bits)


def look_up(table, tokens, bits):
    if bits is None:
        return nn.embedding(table, tokens)
    return quant.dequantize(*[part[tokens] for part in table], group_size=GROUP, bits=bits)


def predict(model, weights, tokens, caches, start):
    """The logits after each of `tokens`, which follow the `start` tokens in the caches."""

    def dense(name, x):
        return product(x, weights[f"{name}.weight"], model.bits) + weights[f"{name}.bias"]

    def norm(name, x):
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return nn.layer_norm(x, scale, bias, epsilon=model.epsilon)

    table, table_bits = weights["wte.weight"], model.bits and 8
    x = nn.absolute_position(look_up(table, tokens, table_bits), weights["wpe.weight"], start)
    positions, updated = start + jnp.arange(len(tokens)), []
    for index, cache in enumerate(caches):
        layer = f"h.{index}"
        heads = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        query, *new = jnp.unstack(heads.reshape(len(x), 3, model.heads, -1), axis=1)
        keys, values = (old.at[positions].set(rows) for old, rows in zip(cache, new))
        visible = jnp.arange(len(keys)) <= positions[:, None]
        mixed = nn.dot_product_attention(query, keys, values, mask=visible)
        x = x + dense(f"{layer}.attn.c_proj", mixed.reshape(x.shape))
        hidden = nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x = x + dense(f"{layer}.mlp.c_proj", hidden)
        updated.append([keys, values])
    return product(norm("ln_f", x), table, table_bits), updated


@ft.jit(static_argnames="model", donate_argnames="caches")
def next_token(model, weights, tokens, caches, start, key, temperature):
    logits, caches = predict(model, weights, tokens, caches, start)
    key = ft.random.fold_in(key, start)
    return nn.sample_logits(key, logits[-1:], temperature=temperature, top_k=40), caches


def generate(model, weights, prompt, length, key, temperature):
    """`length` tokens, one at a time. Only the first step reads the whole prompt."""
    caches, new, start = empty_caches(model, weights, len(prompt) + length), jnp.array(prompt), 0
    for _ in trange(length, unit="token"):
        token, caches = next_token(model, weights, new, caches, start, key, temperature)
        new, start = token, start + len(new)
        yield token.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The most surprising thing about the ocean is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantize the weights")
    parser.add_argument("--length", type=int, default=100, help="how many tokens to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.prompt or options.length < 1 or not options.temperature >= 0:
        parser.error("give a prompt, a positive --length and a --temperature of at least 0")
    try:
        folder = find_folder(options.model)
        model, weights = load_model(folder, options.bits)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use --model {options.model}: {error}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()  # one that was saved after training may still pad and truncate
    tokenizer.no_truncation()
    tokens, limit = tokenizer.encode(options.prompt).ids, len(weights["wpe.weight"])
    if len(tokens) + options.length > limit:
        parser.error(f"the prompt's {len(tokens)} tokens and --length exceed the model's {limit}")
    size = sum(x.nbytes for x in ft.tree.leaves(weights))
    print(f"{size / 1e6:.0f} MB of weights, on {ft.devices()[0]}")

    key, times, end = ft.random.key(options.seed), [], tokenizer.token_to_id("<|endoftext|>")
    for token in generate(model, weights, tuple(tokens), options.length, key, options.temperature):
        if token == end:
            break
        tokens.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(tokens))
    if len(times) > 2:  # the first two steps compile
        print(f"tokens per second: {(len(times) - 2) / (times[-1] - times[1]):.0f}")


if __name__ == "__main__":
    main()

"""Train the character-level transformer on several processes, each with its own shard of the text.

    mpiexec -n 4 python examples/data_parallel.py [FILE ...]

Without mpiexec it runs as one process. Process 0 writes the checkpoints.
"""

import argparse
import math
import sys
import time

import char_transformer as model
import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


def read_shard(paths, rank, count, encoding=None):
    """Files are dealt out if there are enough for all. Otherwise each process keeps a part."""
    if len(paths) >= count:
        return "\n".join(model.read_text(path, encoding) for path in paths[rank::count])
    text = "\n".join(model.read_text(path, encoding) for path in paths or [None])
    return text[rank * len(text) // count : (rank + 1) * len(text) // count]


def tokenize(shard):
    """The size of the alphabet of all the shards, and this one's tokens in it."""
    if len(shard) <= model.CONTEXT:
        sys.exit(f"A shard has {len(shard)} characters, and over {model.CONTEXT} are needed.")
    codes = np.frombuffer(shard.encode("utf-32-le"), "<u4")
    seen = np.bincount(codes, minlength=sys.maxunicode + 1) > 0
    alphabet = np.flatnonzero(lax.pmax(seen, "processes"))
    return len(alphabet), jnp.asarray(np.searchsorted(alphabet, codes), jnp.int32)


def starting_point(alphabet_size, optimizer):
    """The same in every process. They stay the same, as all apply the same mean gradient."""
    key, init_key = ft.random.split(ft.random.key(0))
    params = model.initial_params(init_key, alphabet_size)
    return {"params": params, "state": optimizer.init(params), "key": key, "step": jnp.int32(0)}


def make_step(optimizer, batch_size):
    def step(run, tokens):
        key = ft.random.fold_in(run["key"], run["step"])
        batch = model.random_batch(
            ft.random.fold_in(key, lax.axis_index("processes")), tokens, batch_size
        )
        loss, grads = lax.pmean(ft.value_and_grad(model.loss_fn)(run["params"], batch), "processes")
        updates, state = optimizer.update(grads, run["state"], run["params"])
        params = ft.optim.apply_updates(run["params"], updates)
        return run | {"params": params, "state": state, "step": run["step"] + 1}, loss

    return ft.jit(step)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", help="by default, Python's reference manual")
    parser.add_argument("--encoding", help="of the files, if they are not UTF-8")
    parser.add_argument("--steps", type=int, default=300, help="the length of the whole run")
    parser.add_argument("--batch", type=int, default=model.BATCH, help="for each process")
    parser.add_argument("--checkpoint", default="data_parallel.safetensors")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.save_every) < 1:
        parser.error("--steps, --batch and --save-every must be positive")
    return options


def main():
    options = parse_options()
    ft.distributed.initialize()
    rank, count = ft.process_index(), ft.process_count()
    try:
        shard = read_shard(options.files, rank, count, options.encoding)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    alphabet_size, tokens = tokenize(shard)
    optimizer = model.make_optimizer(options.steps)
    run, step = starting_point(alphabet_size, optimizer), make_step(optimizer, options.batch)
    if options.resume:
        run = ft.load(options.checkpoint, like=run)
    first, start = int(run["step"]), time.perf_counter()
    if rank == 0:
        print(f"{count} processes on {ft.devices()[0]}, from step {first}", flush=True)
    for done in range(first + 1, options.steps + 1):
        run, loss = step(run, tokens)
        if rank == 0 and (done % options.save_every == 0 or done == options.steps):
            ft.save(options.checkpoint, run)
            bits, seconds = loss / math.log(2), time.perf_counter() - start
            print(f"step {done}: {bits:.3f} bits per character, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()

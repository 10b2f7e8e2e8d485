"""Train the character-level transformer on a mesh, and resume on any other.

    python examples/mesh_transformer.py --cpu-devices 4 --mesh 2 2 --steps 200 --stop-at 100
    python examples/mesh_transformer.py --cpu-devices 4 --mesh 4 1 --steps 200 --resume
    mpiexec -n 2 python examples/mesh_transformer.py

The mesh has the axes "data" and "model". The step is that of one device: only the arrays that it
starts from are placed. So the losses are the same on every mesh, up to rounding.
"""

import argparse
import math
import time

import char_transformer as model

import functrace as ft
import functrace.numpy as jnp
from functrace import P

# The axis of each (outputs, inputs) matrix that tensor parallelism splits.
MODEL_AXES = {"qkv": 0, "gate": 0, "up": 0, "out": 1, "down": 1}


def shardings_for(run, mesh, fully):
    """AdamW's moments have the paths of their weights, and so get the same shardings."""

    def sharding(path, leaf):
        entries, axis = [None] * leaf.ndim, MODEL_AXES.get(getattr(path[-1], "key", None))
        if axis is not None:
            entries[axis] = "model"
        free = [k for k, n in enumerate(leaf.shape) if k != axis and n % mesh.shape["data"] == 0]
        if fully and free:
            entries[free[-1]] = "data"
        return ft.NamedSharding(mesh, P(*entries))

    return ft.tree.map_with_path(sharding, run)


def make_step(optimizer, mesh, batch_size):
    def step(run, tokens):
        batch = model.random_batch(ft.random.fold_in(run["key"], run["step"]), tokens, batch_size)
        batch = ft.lax.with_sharding_constraint(batch, ft.NamedSharding(mesh, P("data")))
        loss, grads = ft.value_and_grad(model.loss_fn)(run["params"], batch)
        updates, state = optimizer.update(grads, run["state"], run["params"])
        params = ft.optim.apply_updates(run["params"], updates)
        return run | {"params": params, "state": state, "step": run["step"] + 1}, loss

    return step


def starting_point(alphabet_size, optimizer):
    key, init_key = ft.random.split(ft.random.key(0))
    params = model.initial_params(init_key, alphabet_size)
    return {"params": params, "state": optimizer.init(params), "key": key, "step": jnp.int32(0)}


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", help="by default, Python's reference manual")
    parser.add_argument("--mesh", type=int, nargs=2, help="by default, all devices along data")
    parser.add_argument("--cpu-devices", type=int, help="use so many CPU devices in each process")
    parser.add_argument("--replicate", action="store_true", help="keep weights whole along data")
    parser.add_argument("--batch", type=int, default=model.BATCH, help="over all devices")
    parser.add_argument("--steps", type=int, default=300, help="the length of the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    parser.add_argument("--checkpoint", default="mesh_transformer_checkpoint")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--print-every", type=int, default=10)
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--explain", action="store_true", help="show a step's costs, and stop")
    options = parser.parse_args()
    counts = options.steps, options.batch, options.save_every, options.print_every
    if min(*counts, *options.mesh or [1]) < 1:
        parser.error("the counts and the sizes of the mesh must be positive")
    return parser, options


def main():
    parser, options = parse_options()
    if options.cpu_devices:
        ft.config.update("device", "cpu")
        ft.config.update("num_cpu_devices", options.cpu_devices)
    ft.distributed.initialize()
    report = print if ft.process_index() == 0 else lambda *_, **__: None
    optimizer, sizes = model.make_optimizer(options.steps), options.mesh or (ft.device_count(), 1)
    if options.batch % sizes[0]:
        parser.error(f"--batch must be a multiple of {sizes[0]}, the mesh's size along data")
    try:
        alphabet, tokens, _ = model.tokenize(model.read_text(options.text))
        mesh = ft.make_mesh(sizes, ("data", "model"), (ft.sharding.AxisType.Auto,) * 2)
        start = lambda: starting_point(len(alphabet), optimizer)
        shardings = shardings_for(ft.eval_shape(start), mesh, not options.replicate)
        run = ft.jit(start, out_shardings=shardings)()  # no device ever holds all of it
        if options.resume:
            run = ft.load(options.checkpoint, like=run)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    tokens = ft.device_put(tokens, ft.NamedSharding(mesh, P()))
    step = make_step(optimizer, mesh, options.batch)
    step = ft.jit(step, out_shardings=(shardings, None), donate_argnums=0)
    if options.explain:
        return report(ft.explain(step, run, tokens))

    first, began = int(run["step"]), time.perf_counter()
    held = sum(x.addressable_shards[0].data.nbytes for x in ft.tree.leaves(run))
    report(f"{dict(mesh.shape)}: {held / 1e6:.2f} MB on each device, from step {first}", flush=True)
    last = options.steps if options.stop_at is None else min(options.stop_at, options.steps)
    for done in range(first + 1, last + 1):
        run, loss = step(run, tokens)
        if done % options.save_every == 0 or done == last:
            ft.save(options.checkpoint, run, "sharded")
        if done % options.print_every == 0 or done == last:
            bits, seconds = float(loss) / math.log(2), time.perf_counter() - began
            report(f"step {done}: {bits:.5f} bits per character, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()

"""Partitioned programs give what whole ones do, and send no more than the textbook's bytes."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax, nn
from functrace.transforms.sharding import buckets, graph, per_device
from tests.support.lockstep import checked, messages, sent

ROWS, COLUMNS, WHOLE = P("x"), P(None, "x"), P()
LABELS = np.arange(64) * 7 % 16


def all_reduce(elements, devices=4):
    return 2 * 4 * elements * (devices - 1) // devices


def descent(up, down, x):
    loss = lambda up, down: (jnp.tanh(x @ up) @ down + x).sum() ** 2
    return [w - 1e-4 * slope for w, slope in zip((up, down), ft.grad(loss, (0, 1))(up, down))]


def test_data_parallelism_sums_the_gradients_in_one_bucket():
    found = checked(descent, (4,), ((8, 16), WHOLE), ((16, 8), WHOLE), ((256, 8), ROWS))
    assert sent(found) == {"all-reduce": all_reduce(1 + 2 * 128)} and messages(found) == 2
    assert found.outputs == (WHOLE, WHOLE)


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_full_sharding_gathers_each_weight_once_and_scatters_its_gradient(spec):
    found = checked(descent, (4,), ((8, 16), spec), ((16, 8), spec), ((256, 8), ROWS))
    half = all_reduce(2 * 128) // 2
    assert sent(found) == {"all-gather": half, "reduce-scatter": half, "all-reduce": all_reduce(1)}
    assert found.outputs == (spec, spec) and messages(found) == 3


def test_the_backward_pass_gathers_again_what_is_too_much_to_keep(monkeypatch):
    monkeypatch.setattr(per_device, "_MAX_KEPT", 100)
    found = checked(descent, (4,), ((8, 16), ROWS), ((16, 8), ROWS), ((256, 8), ROWS))
    gathers = [x.source.backward for x in found.transfers if x.kind == "all-gather"]
    assert gathers == [False, False, True]  # nothing needs the gradient of `x`, and so `up`


def test_tensor_parallelism_sums_activations_and_moves_no_weight():
    def block(a, b, down, x):
        return ft.value_and_grad(lambda x: (nn.gelu(((x @ a) * (x @ b)) @ down) ** 2).sum())(x)[1]

    found = checked(block, (4,), *[((8, 64), COLUMNS)] * 2, ((64, 8), ROWS), ((4, 8), WHOLE))
    assert sent(found) == {"all-reduce": 2 * all_reduce(4 * 8)}  # x's two cotangents go as one


def test_a_full_bucket_leaves_before_the_backward_pass_ends(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2 * 8 * 8 * 4)
    slopes = lambda x, *ws: ft.grad(
        lambda ws: jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1] @ ws[2] @ ws[3]).sum()
    )(ws)
    found = checked(slopes, (4,), ((16, 8), ROWS), *[((8, 8), WHOLE)] * 4)
    names = [e.primitive.name for e in found.program.equations]
    assert messages(found) == 2 and "matmul" in names[names.index("collective") :]


def test_axes_that_a_product_merges_stay_split():
    product = lambda x, w: jnp.einsum("btd,dkhe->btkhe", x, w)
    given = ((4, 6, 8), P("x", "y")), ((8, 3, 4, 2), P(None, None, "z"))
    found = checked(product, (2, 2, 2), *given)
    assert not sent(found) and found.outputs == (P("x", "y", None, "z"),)


def test_a_split_table_is_read_and_updated_where_it_lies():
    def lookup(table, tokens):
        rows, pull = ft.vjp(lambda table: table.at[tokens].get(mode="fill", fill_value=0), table)
        return rows, table + pull(rows)[0]

    found = checked(lookup, (4,), ((400, 8), ROWS), (np.array([399, 0, 7, 7, 400, -1]), WHOLE))
    assert sent(found) == {"all-reduce": all_reduce(6 * 8)} and found.outputs == (WHOLE, ROWS)


def test_both_gradients_of_a_tied_table_share_a_reduction():
    loss = lambda table, tokens: nn.cross_entropy(table[tokens] @ table.T, tokens).sum()
    found = checked(ft.grad(loss), (4,), ((16, 8), WHOLE), (LABELS, ROWS))
    assert sent(found) == {"all-reduce": all_reduce(16 * 8)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, labels: x[jnp.arange(64), labels],
        lambda x, labels: x.at[jnp.arange(64), labels].mul(3.0),
        lambda x, labels: jnp.sort(x, 1),
        lambda x, labels: lax.dynamic_update_slice(x, x[:, :2], (0, jnp.int32(3))),
        lambda x, labels: jnp.linalg.inv(x.reshape(-1, 4, 4) + 9 * jnp.eye(4)),
        lambda x, labels: jnp.fft.rfft(x).real,
        lambda x, labels: x[::2],
        lambda x, labels: ft.vmap(lambda row, n: lax.fori_loop(0, n, lambda _, y: y / 2, row))(
            x, labels
        ),
    ],
)
def test_work_on_each_row_sends_nothing(function):
    found = checked(function, (4,), ((64, 16), ROWS), (LABELS, ROWS))
    assert not sent(found) and found.outputs == (ROWS,)


@pytest.mark.parametrize("spec", [ROWS, P("y", "x"), P(None, ("y", "x"))])
def test_each_device_draws_its_own_part_of_the_same_bits(spec):
    draw = lambda seed: ft.random.bits(ft.random.key(seed), (6, 8))
    found = checked(draw, (2, 2), (np.int32(3), WHOLE), outputs=[spec], tolerance=0)
    sizes = [x.type.size for e in found.program.equations for x in e.results]
    assert not sent(found) and max(sizes) < 6 * 8


@pytest.mark.parametrize(
    ("spec", "key_heads"), [(ROWS, 2), (P(None, None, "x"), 2), (P(None, None, "x"), 1)]
)
def test_attention_splits_by_sequence_or_head(spec, key_heads):
    loss = lambda *qkv: (nn.dot_product_attention(*qkv, is_causal=True) ** 2).sum()
    keys = (2, 6, key_heads, 4), spec if key_heads > 1 else WHOLE
    found = checked(ft.grad(loss, (0, 1, 2)), (2,), ((2, 6, 4, 4), spec), keys, keys)
    assert sent(found) == ({} if key_heads > 1 else {"all-reduce": 2 * all_reduce(48, 2)})


def test_a_grouped_convolution_splits_by_group():
    axes = "NHWC", "HWIO", "NHWC"
    conv = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, axes, 4)
    last = P(None, None, None, "x")
    slopes = ft.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))
    assert not sent(checked(slopes, (2,), ((2, 5, 5, 8), last), ((3, 3, 2, 12), last)))


def recurrent_slope(w, xs):
    step = lambda w: lambda h, x: (jnp.tanh(h @ w + x), None)
    return w - ft.grad(lambda w: lax.scan(step(w), jnp.zeros(xs.shape[1:]), xs)[0].sum())(w)


def test_a_loop_sends_a_small_weight_and_its_gradient_once():
    found = checked(recurrent_slope, (4,), ((8, 8), ROWS), ((5, 32, 8), COLUMNS))
    assert sent(found) == dict.fromkeys(["all-gather", "reduce-scatter"], all_reduce(64) // 2)


def test_a_loop_keeps_a_large_weight_split(monkeypatch):
    monkeypatch.setattr(graph, "_MAX_KEPT_WHOLE", 100)
    found = checked(recurrent_slope, (4,), ((8, 8), ROWS), ((5, 256, 8), COLUMNS))
    assert {x.times for x in found.transfers} == {5}


def test_scanned_checkpointed_layers_gather_one_layer_at_a_time():
    layer = ft.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    step = lambda ws, x: ws - ft.grad(lambda ws: lax.scan(layer, x, ws)[0].sum())(ws)
    found = checked(step, (4,), ((3, 8, 8), COLUMNS), ((256, 8), ROWS))
    listed = [(x.kind, x.times) for x in found.transfers]
    assert listed == [("all-gather", 3), ("all-gather", 3), ("reduce-scatter", 3)]


def test_a_result_splits_what_feeds_it_through_a_branch_and_a_loop():
    def function(x, w):
        y = lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, x @ w)
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * y), (0, y))[1]

    found = checked(function, (4,), ((16, 8), None), ((8, 8), WHOLE), outputs=[ROWS])
    assert found.inputs == (ROWS, WHOLE) and not sent(found)


def test_a_batched_loop_with_a_collective_keeps_the_devices_in_step():
    grow = lambda row: lax.while_loop(lambda y: y.sum() < 50, lambda y: 2 * y, abs(row))
    scales = np.float32(np.logspace(-3, 2, 4)[:, None] * np.ones(6))
    assert "all-reduce (max)" in sent(checked(ft.vmap(grow), (2, 2), (scales, P("x", "y"))))


def test_an_operation_without_a_rule_gathers_its_operands():
    roll = lambda x: ft.pure_callback(lambda y: np.roll(y, 5), x, x)
    assert sent(checked(roll, (4,), ((8, 4), ROWS))) == {"all-gather": 3 * 8 * 4}


def test_an_effect_happens_once_with_the_whole_array():
    seen = []

    def counted(x):
        note = lambda y: seen.append(np.shape(y)) or np.float32(2)
        return x * ft.experimental.io_callback(note, ft.ShapeDtypeStruct((), jnp.float32), x)

    checked(counted, (2, 2), ((8, 4), P("x", "y")))
    assert seen == [(8, 4)] * 2  # once in the reference


@pytest.mark.parametrize("reduce", [jnp.prod, jnp.min, jnp.argmax, jnp.all, jnp.bitwise_xor.reduce])
def test_every_reduction_combines_the_devices_parts(reduce):
    data = np.random.default_rng(0).integers(0, 4, (8, 6), np.int32)
    found = checked(lambda x: reduce(x, 0), (4,), (data, ROWS), tolerance=0)
    assert [x.type.shape for x in found.transfers] == [(6,)]


def test_a_shard_map_over_some_axes_leaves_the_others_split():
    with ft.default_device("cpu"), ft.config.override("num_cpu_devices", 4):
        mesh = ft.make_mesh((2, 2), ("x", "y"), (ft.sharding.AxisType.Auto,) * 2)
        centred = lambda x: x - lax.pmean(x, "x")
        options = {"mesh": mesh, "axis_names": {"x"}, "in_specs": ROWS, "out_specs": ROWS}
        function, data = ft.jit(ft.shard_map(centred, **options)), np.arange(32.0).reshape(2, 2, 8)
        x = ft.device_put(data.reshape(4, 8), ft.NamedSharding(mesh, P("x", "y")))
        np.testing.assert_allclose(function(x), (data - data.mean(0)).reshape(4, 8))
        assert sent(function.lower(x).partitioned) == {"all-reduce": all_reduce(2 * 4, 2)}


def test_explain_gives_each_collective_its_bytes_and_line():
    def gram(x):
        y = jnp.tanh(x)
        return y.T @ y

    with ft.default_device("cpu"), ft.config.override("num_cpu_devices", 4):
        x = ft.device_put(np.ones((32, 10)), ft.NamedSharding(ft.make_mesh((4,), ("x",)), ROWS))
        lines = str(ft.explain(gram, x)).splitlines()
    title = lines.index("Each device sends 600 B in 1 collective, which the times leave out")
    assert lines[title + 2].split()[:5] == ["600", "B", "1", "all-reduce", "x"]
    assert lines[title + 2].endswith("return y.T @ y")

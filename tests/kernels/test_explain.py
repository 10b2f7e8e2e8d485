"""functrace.explain, and the analyses of a compiled function."""

import html.parser
import re
import runpy

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, lax
from tests.support.backends import EMITTERS, emitting

N = 256


def layer(params, x):
    hidden = x @ params["<w>"]  # <script>alert(1)</script> & more
    centred = hidden - hidden.mean(0)
    return jnp.tanh(centred)


def layer_arguments():
    return {"<w>": np.ones((N, N), np.float32)}, np.ones((4 * N, N), np.float32)


def line_offsets(step):
    return {source.line - layer.__code__.co_firstlineno for source in step.lines}


@pytest.mark.parametrize("emitter", EMITTERS)
def test_each_step_has_its_lines_code_cost_and_time(emitter):
    with emitting(emitter, lambda: ft.jit(layer).lower(*layer_arguments())):
        report = ft.explain(layer, *layer_arguments())
    (product,) = (step for step in report.steps if step.kind == "product")
    last = report.steps[-1]
    assert (line_offsets(product), line_offsets(last)) == ({1}, {2, 3})
    assert (product.operations, product.bytes) == (2 * 4 * N**3, 4 * 9 * N**2)
    assert 4 * 8 * N**2 <= last.bytes < 4 * 9 * N**2 and last.results == ["result"]
    assert "tanh" in last.summary and "grid" in last.loops
    assert last.code and last.code != report.steps[0].code
    assert all(0 < step.seconds < 10 for step in report.steps) and report.seconds > 0
    assert report.memory["arguments"] == 4 * 5 * N**2 and report.peak_bytes >= 4 * 9 * N**2


def test_neighbours_say_why_they_are_apart():
    def smooth(x):
        y = jnp.exp(jnp.sin(x))
        return jnp.linalg.eigvalsh(y[:, None] * y) + 1

    reasons = lambda report: " ".join(link.reason for s in report.steps for link in s.links)
    abstract = ft.ShapeDtypeStruct((4 * N,), np.float32)
    assert "each element many times" in reasons(ft.explain(smooth, abstract))
    report = ft.explain(ft.jit(layer).lower(*layer_arguments()).compile())
    assert "matrix product" in reasons(report) and report.seconds is None


def test_cuda_is_explained_without_a_gpu():
    pytest.importorskip("cuda.bindings.nvrtc")
    report = ft.explain(ft.jit(jnp.tanh).lower(np.ones(N)).compile("cuda"))
    assert report.target == "cuda" and "KERNEL(" in report.steps[0].code.splitlines()[0]


def test_loops_and_branches_run_on_real_values_without_effects_or_donation():
    calls = []

    def function(x, steps, mode):
        def body(_, x):
            debug.callback(calls.append, x)
            return lax.cond(
                x[0, 0] > 0, lambda: jnp.tanh(x @ x), lambda: x * jnp.linalg.eigvals(x).real
            )

        return lax.fori_loop(0, steps, body, x) if mode == "loop" else x

    x, jitted = jnp.ones((64, 64)), ft.jit(function, static_argnums=2, donate_argnums=0)
    few, many = (ft.explain(jitted, x, steps, "loop") for steps in (1, 1000))
    assert not calls and (x == 1).all()
    timed = {step.kind: step.seconds for step in few.steps}
    assert timed["product"] > 0 and timed["branch"] > 0
    assert [step.seconds for step in few.steps if "eig" in step.summary] == [None]
    (loop,) = (step for step in many.steps if step.kind == "loop")
    assert loop.seconds > 10 * timed["loop"]
    assert re.search(r"in loop \d, case 1 of \d, product", few.listing())
    assert few.memory["results"] == 0


def tower(params, x):
    for number, w in enumerate(params):
        with ft.named_scope(f"layer_{number}"):
            x = block(w, x)
    return x.sum()


@ft.jit
def block(w, x):
    with ft.named_scope("dense"):
        x = x @ w
    return jnp.tanh(x)


def test_repeated_layers_fold_and_a_call_keeps_its_scopes():
    def explained(depth):
        params = [ft.ShapeDtypeStruct((N, N), np.float32)] * depth
        with ft.config.override("device", "cpu"):  # where each product is one step
            return ft.explain(ft.grad(tower), params, ft.ShapeDtypeStruct((4 * N, N), np.float32))

    shallow, deep = explained(4), explained(8)
    assert len(str(deep).splitlines()) == len(str(shallow).splitlines()) < 50
    assert len(deep.listing().splitlines()) > 1.5 * len(shallow.listing().splitlines())
    layers, dense = deep.scopes
    assert (layers.path, layers.copies, dense.path) == (("layer_*",), 8, ("layer_*", "dense"))
    first = deep.lines[0]
    assert "x @ w" in str(first.source) and 0.8 < first.share <= dense.share + 1e-9 < layers.share
    assert first.backward / first.share == pytest.approx(15 / 23)  # of the products
    assert sum(step.share for step in deep.kernels) == pytest.approx(1)
    activations, *others = deep.holders  # the backward pass needs one of each layer
    assert activations.source.line - block.__wrapped__.__code__.co_firstlineno in (3, 4)
    assert activations.bytes == activations.arrays * 16 * N**2 and activations.arrays >= 7
    assert (8 * 4 * N**2, 8, "argument params", None) in others
    assert 0.8 * deep.peak_bytes < sum(x.bytes for x in deep.holders) <= deep.peak_bytes


def test_a_slow_line_comes_first_though_a_loop_reaches_it_late():
    def function(x):
        def body(step, x):
            slow = lambda: jnp.sort(x)
            return lax.cond(step > 0, slow, lambda: x)[::-1] + 1

        return lax.fori_loop(0, 20, body, jnp.cos(x))

    report = ft.explain(function, np.arange(50_000.0))
    assert "jnp.sort" in str(report.lines[0].source) and report.lines[0].share > 0.5
    assert sum(step.share for step in report.kernels) == pytest.approx(1)


def test_the_lines_of_a_fused_kernel_share_it_by_their_arithmetic():
    def function(x):
        y = x + 1
        return jnp.sin(y)

    sine, addition = ft.explain(function, ft.ShapeDtypeStruct((N, N), np.float32)).lines
    assert "sin" in str(sine.source) and sine.share > 4 * addition.share > 0


@pytest.mark.parametrize("shape", [(4096,), (64, 128)], ids=["in one kernel", "with a product"])
def test_the_time_of_a_loop_goes_to_the_lines_of_its_body(shape):
    def step(x, _):
        x = x + 1
        return jnp.tanh(x @ jnp.eye(128)) if x.ndim else jnp.sin(jnp.exp(x)), None

    run = ft.vmap(lambda x: lax.scan(step, x, length=100)[0])
    first, *_ = ft.explain(ft.jit(run).lower(jnp.ones(shape))).lines
    assert first.source.line == step.__code__.co_firstlineno + 2 and first.share > 0.6


def test_what_a_function_stores_in_its_arguments_is_counted():
    def step(model, x):
        model["w"] = model["w"] @ x
        return x.sum()

    model = {"w": (w := jnp.ones((N, N)))}
    report = ft.explain(step, model, w)
    assert "product" in [step.kind for step in report.steps] and model["w"] is w


def test_a_product_is_nearer_its_roofline_than_a_sort():
    x = np.random.default_rng(0).normal(size=(1024, 1024))
    product, ordering = ft.explain(lambda x: x @ x, x), ft.explain(jnp.sort, x)
    assert 1 >= product.roofline > ordering.roofline > 0
    assert product.roofline == min(2 * 1024**3 / product.peaks.operations / product.seconds, 1)


def test_a_librarys_operations_belong_to_the_line_that_called_it(tmp_path):
    (path := tmp_path / "site-packages" / "layers.py").parent.mkdir()
    path.write_text("import functrace as ft\nroot = lambda x: x**0.5\nfast = ft.jit(root)\n")
    library = runpy.run_path(str(path))

    def model(x):
        a = library["root"](x)
        b = library["fast"](x + 1)
        return a, b, library["fast"](x + 2)

    lines = ft.explain(model, ft.ShapeDtypeStruct((N,), np.float32)).lines
    assert sorted(line.source.line - model.__code__.co_firstlineno for line in lines) == [1, 2, 3]
    assert min(line.share for line in lines) > 0.2
    with ft.debug_nans(), pytest.raises(FloatingPointError, match=r"(?s)layers.py:2.*from .* a = "):
        ft.jit(model)(-jnp.ones(3))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_escapes_the_users_text(tmp_path):
    named = lambda params, x: {"</svg>": layer(params, x)}
    named.__name__ = "<img src=x>"
    report = ft.explain(named, *layer_arguments())
    report.save(tmp_path / "page.html")
    for page in map(Page, [(tmp_path / "page.html").read_text("utf-8"), report._repr_html_()]):
        assert {"svg", "table", "pre"} <= set(page.tags)
        assert not {"script", "img", "link", "w"} & set(page.tags)
        for text in "<script>alert(1)</script> & more", "params['<w>']", "<img src=x>", "</svg>":
            assert text in page.text
        targets = {"#" + value for name, value in page.attributes if name == "id"}
        links = {value for name, value in page.attributes if name in ("href", "src")}
        assert links == targets


def test_a_function_with_no_kernels_is_explained():
    report = ft.explain(lambda: None)
    assert "0 kernels" in str(report) and "<svg" in report.to_html()


def test_a_compiled_function_knows_its_costs_and_checks_its_arguments():
    scale = ft.jit(lambda x, rate: x * rate, donate_argnums=0)
    compiled = scale.lower(np.ones(N), ft.ShapeDtypeStruct((), np.float32)).compile()
    assert compiled.cost_analysis() == {"flops": N, "bytes accessed": 8 * N + 4}
    assert compiled.memory_analysis() == (4 * N + 4, 4 * N, 0, 4 * N)
    assert compiled(np.ones(N), 3.0).tolist() == [3] * N
    with pytest.raises(TypeError, match=r"for x of type float32\[256\], not float32\[3\]"):
        compiled(np.ones(3), 3.0)

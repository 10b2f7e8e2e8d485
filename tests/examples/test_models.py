"""Short forms of the convolutional classifier, the character transformer and GPT-2."""

import codecs
import importlib.util
import json
import sys
import unicodedata

import numpy as np
import pytest
import safetensors.numpy
import scipy.special as sp

import functrace as ft
import functrace.numpy as jnp
from tests.support.arrays import close
from tests.support.processes import ROOT

TEXT = "The café's quick brown fox\njumps over the lazy dog.\n" * 20


def example(name, *needs, **constants):
    """A fresh copy of an example's module, with smaller constants."""
    for package in "tqdm", *needs:
        pytest.importorskip(package)
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    vars(module).update(constants)
    return module


@pytest.fixture
def main(monkeypatch, capsys, tmp_path):
    """Runs an example's command line in a scratch folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    deterministic = ft.config.deterministic
    yield call
    ft.config.update("deterministic", deterministic)


@pytest.fixture(scope="module")
def transformer():
    sizes = {"LAYERS": 1, "WIDTH": 32, "HIDDEN": 32, "HEAD_WIDTH": 8, "CONTEXT": 16}
    return example("char_transformer", "matplotlib", **sizes)


def test_the_classifier_learns(main, tmp_path):
    printed = main(
        example("digits_cnn", "sklearn", "matplotlib", CHANNELS=(1, 8, 16, 16)), "--epochs=4"
    )
    assert float(printed.split()[-1]) > 0.9 and (tmp_path / "digits_cnn.png").exists()


def test_the_transformer_learns_and_resumes_bit_for_bit(transformer, main, tmp_path, capsys):
    (tmp_path / "text").write_bytes(TEXT.encode())
    common = "text", "--steps=150", "--length=40", "--temperature=0"
    printed = main(transformer, *common, "--checkpoint=whole")
    assert TEXT[:43] in printed and float(printed.split()[-1]) < 0.5
    main(transformer, *common, "--checkpoint=parts", "--stop-at=70")
    assert main(transformer, *common, "--checkpoint=parts", "--resume") == printed
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()
    (tmp_path / "text").write_bytes(TEXT[::-1].encode())
    with pytest.raises(SystemExit):
        main(transformer, *common, "--checkpoint=parts", "--resume")
    assert "another text" in capsys.readouterr().err


def test_the_cache_gives_the_logits_of_a_whole_pass(transformer):
    params, tokens = transformer.initial_params(ft.random.key(0), 11), jnp.arange(21)[None] % 11
    caches, step = [[jnp.zeros((1, 16, 2, 8))] * 2], ft.jit(transformer.predict)
    for position in range(21):  # the ring wraps, which with one layer is a sliding window
        logits, caches = step(params, tokens[:, position, None], caches, position)
        if position in (3, 20):
            window = tokens[:, max(position - 15, 0) : position + 1]
            close(logits[0, 0], transformer.predict(params, window)[0][0, -1])


SAVED_AS = {
    "mark": (TEXT.encode("utf-8-sig"), None),
    "windows": (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    "big-endian": (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "utf-16-be"),
    "mac": (unicodedata.normalize("NFD", TEXT.replace("\n", "\r")).encode(), None),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_however_it_was_saved(transformer, tmp_path, form):
    data, encoding = SAVED_AS[form]
    (tmp_path / "text").write_bytes(data)
    assert transformer.read_text(tmp_path / "text", encoding) == TEXT


def test_unreadable_text_names_the_cause(transformer, tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(ValueError, match=r"utf-8.* position 7.*--encoding"):
        transformer.read_text(path)
    assert transformer.read_text(path, "cp1252") == TEXT
    with pytest.raises(ValueError, match="has 0 characters"):
        transformer.tokenize("")


@pytest.fixture(scope="module")
def gpt2():
    return example("gpt2", "huggingface_hub", "tokenizers")


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder with a random model of two layers and 32 features, and its weights."""
    tokenizers = pytest.importorskip("tokenizers")
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    layer = {"ln_1": [32], "attn.c_attn": [32, 96], "attn.c_proj": [32, 32]}
    layer |= {"ln_2": [32], "mlp.c_fc": [32, 128], "mlp.c_proj": [128, 32]}
    shapes = {f"h.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    draw = lambda shape: rng.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
    weights = {"wte.weight": draw([26, 32]), "wpe.weight": draw([12, 32])}
    for name, shape in (shapes | {"ln_f": [32]}).items():
        weights |= {f"{name}.weight": draw(shape), f"{name}.bias": draw(shape[-1:]) - 1}
    stored = {f"transformer.{name}": x for name, x in weights.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    config = {"n_layer": 2, "n_head": 4, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    letters = tokenizers.models.BPE({chr(ord("a") + i): i for i in range(26)}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    tokenizer.enable_padding(length=20)  # as training leaves it
    tokenizer.enable_truncation(1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, {name: np.float64(x) for name, x in weights.items()}


def gpt2_in_numpy(w, tokens):
    dense = lambda name, x: x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in "h.0", "h.1":
        parts = np.split(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 12, axis=1)
        heads = [
            sp.softmax(np.where(np.tri(len(x)), q @ k.T / np.sqrt(8), -np.inf), 1) @ v
            for q, k, v in zip(parts[:4], parts[4:8], parts[8:])
        ]
        x = x + dense(f"{h}.attn.c_proj", np.hstack(heads))
        u = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        u = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
        x = x + dense(f"{h}.mlp.c_proj", u)
    return norm("ln_f", x) @ w["wte.weight"].T


def logits_in_two_calls(gpt2, folder, bits, tokens):
    model, weights = gpt2.load_model(folder, bits)
    caches, half = gpt2.empty_caches(model, weights, len(tokens)), len(tokens) // 2
    predict = ft.jit(gpt2.predict, static_argnums=0)
    early, caches = predict(model, weights, tokens[:half], caches, 0)
    return np.concatenate([early, predict(model, weights, tokens[half:], caches, half)[0]])


@pytest.mark.parametrize(
    ("bits", "least", "most"), [(None, 0, 1e-5), (8, 1e-3, 0.03), (4, 0.03, 0.3)]
)
def test_gpt2_logits(gpt2, tiny_gpt2, bits, least, most):
    (folder, weights), tokens = tiny_gpt2, np.array([3, 1, 4, 1, 5, 9, 2, 25])
    found, expected = (
        logits_in_two_calls(gpt2, folder, bits, tokens),
        gpt2_in_numpy(weights, tokens),
    )
    assert least <= np.linalg.norm(found - expected) / np.linalg.norm(expected) < most


def test_gpt2_continues_a_prompt(gpt2, tiny_gpt2, main):
    (folder, weights), tokens = tiny_gpt2, [2, 0, 1]
    for _ in range(9):
        tokens.append(gpt2_in_numpy(weights, tokens)[-1].argmax())
    printed = main(gpt2, "cab", f"--model={folder}", "--length=9", "--temperature=0")
    assert " ".join(chr(ord("a") + token) for token in tokens) in printed


def test_published_gpt2_matches_transformers(torch, transformers, gpt2):
    try:
        folder = gpt2.find_folder("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    text = "It is a truth universally acknowledged, that a single man in possession of a fortune"
    tokens = np.array(
        gpt2.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:16]
    )
    with torch.no_grad():
        model = transformers.GPT2LMHeadModel.from_pretrained(folder, use_kernels=False)
        expected = model(torch.tensor(tokens)[None]).logits[0].numpy()
    error = abs(logits_in_two_calls(gpt2, folder, None, tokens) - expected).max()
    print(f"the logits differ by at most {error:.1e}")
    assert error < 1e-3
    for bits, most in (8, 0.01), (4, 0.3):
        found = logits_in_two_calls(gpt2, folder, bits, tokens)
        divergence = sp.rel_entr(sp.softmax(expected, 1), sp.softmax(found, 1)).sum(1).mean()
        print(f"{bits} bits: a KL divergence of {divergence:.4f} a token")
        assert divergence < most


@pytest.mark.rotating(3)
def test_the_transformer_has_the_same_losses_on_any_mesh(transformer, main, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "char_transformer", transformer)
    monkeypatch.setattr(ft.distributed, "initialize", lambda: None)
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8")

    def losses(devices, *options):
        with ft.default_device("cpu"), ft.config.override("num_cpu_devices", devices):
            printed = main(
                example("mesh_transformer"), path, "--steps=4", "--print-every=1", *options
            )
        return [float(line.split()[2]) for line in printed.splitlines()[1:]]

    alone = losses(1, "--checkpoint=alone")
    resumed = losses(4, "--mesh", 2, 2, "--stop-at=2") + losses(2, "--resume")
    assert len(alone) == 4 and alone[-1] < alone[0]
    np.testing.assert_allclose(resumed, alone, rtol=1e-4)

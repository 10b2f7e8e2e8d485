"""Saving and loading: against NumPy's and safetensors' own readers and writers."""

import collections
import dataclasses
import errno
import io
import json
import os
import pickle
import struct
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import functrace as ft
import functrace.numpy as jnp
from functrace.core import dtypes

from .test_top_level import ROOT, run_python

FORMATS = ["npy", "npz", "safetensors"]
TYPES = sorted(dtypes.NUMERIC, key=str)
Moments = collections.namedtuple("Moments", "count mean")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@ft.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object


def random_bits(dtype, shape=(3, 5)):
    """Any bit patterns, so NaNs with payloads and subnormals too."""
    high = 2 if dtype == np.bool_ else 256
    raw = np.random.default_rng(0).integers(0, high, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def assert_identical(found, expected):
    assert ft.tree.structure(found) == ft.tree.structure(expected)
    for a, b in zip(ft.tree.leaves(found), ft.tree.leaves(expected)):
        if isinstance(b, ft.Array):
            assert a.type is b.type
            assert a.host_value("A test").tobytes() == b.host_value("A test").tobytes()
        else:
            assert (type(a), repr(a)) == (type(b), repr(b))


def assert_holds(found, values):
    assert isinstance(found, ft.Array)
    assert (found.dtype, found.shape) == (values.dtype, values.shape)
    assert np.asarray(found).tobytes() == values.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_every_type_and_shape_survives(tmp_path, format):
    path = tmp_path / f"x.{format}"
    for dtype in TYPES:
        for shape in (3, 5), (), (0, 2):
            x = jnp.asarray(random_bits(dtype, shape), dtype).T
            ft.save(stream := io.BytesIO(), x, format)
            assert_identical(ft.load(io.BytesIO(stream.getvalue()), like=x), x)
        ft.save(path, x := jnp.asarray(random_bits(dtype), dtype).T)
        assert_identical(ft.load(path), x if format == "npy" else {"array": x})
    assert os.listdir(tmp_path) == [path.name]


def test_other_libraries_read_our_files(tmp_path):
    values = {str(d): random_bits(d) for d in TYPES if d != np.complex128}
    ft.save(tmp_path / "x.SafeTensors", values)
    ft.save(tmp_path / "x.NPZ", values)
    with np.load(tmp_path / "x.NPZ") as archive:
        for read in archive, safetensors.numpy.load_file(tmp_path / "x.SafeTensors"):
            assert {n: read[n].tobytes() for n in read} == {n: values[n].tobytes() for n in values}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
def test_numpy_files_in_any_order(tmp_path, order, byte_order):
    for code in "f2", "f4", "f8", "i2", "u8", "c8":
        values = np.arange(24).reshape(2, 3, 4).astype(code)
        stored = values.astype(byte_order + code, order=order)
        np.savez_compressed(tmp_path / "x.npz", **{"a/b": stored})
        assert_holds(ft.load(tmp_path / "x.npz")["a/b"], values)
        for version in (1, 0), (2, 0), (3, 0):
            with open(tmp_path / "X.NPY", "wb") as file:
                np.lib.format.write_array(file, stored, version)
            assert_holds(ft.load(tmp_path / "X.NPY"), values)
        ft.save(tmp_path / "x.ckpt", {"x": stored})
        assert_holds(ft.load(tmp_path / "x.ckpt")["x"], values)


def npy_bytes(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_the_spellings_that_mlx_writes():
    values = np.array([1.5, -2], ml_dtypes.bfloat16)
    header = "{'descr': '<V2', 'fortran_order': False, 'shape': (2, )}\n"
    assert_holds(ft.load(io.BytesIO(npy_bytes(header, values.tobytes()))), values)
    entries = {"__metadata__": None, "x": {"data_offsets": [0, 4], "dtype": "BF16", "shape": [2]}}
    assert_holds(ft.load(io.BytesIO(safetensors_bytes(entries, values.tobytes())))["x"], values)


def test_a_pytorch_state_dict_fills_a_nested_tree(tmp_path):
    flat = {"layers.0.weight": np.eye(2, dtype=np.float32), "layers.0.bias": np.ones(2, np.float32)}
    safetensors.numpy.save_file(flat, tmp_path / "x.safetensors", {"format": "pt"})
    like = ft.eval_shape(lambda: {"layers": [Layer(jnp.zeros((2, 2)), jnp.zeros(2))]})
    (layer,) = ft.load(tmp_path / "x.safetensors", like=like)["layers"]
    assert_holds(layer.weight, flat["layers.0.weight"])
    assert_holds(layer.bias, flat["layers.0.bias"])


def checkpoint_of_version_1():
    """What tests/data/checkpoint_v1.safetensors holds. Neither may ever change."""
    return {
        "layers": [Layer(jnp.array([[1.5, -2.0]], jnp.bfloat16), None), Layer(jnp.array(0.5), ())],
        "moments": Moments(jnp.array(7, jnp.int32), jnp.array([1 + 2j, 0.1], jnp.complex128)),
        "key": ft.random.wrap_key_data(jnp.array([[1, 2], [3, 4]], jnp.uint32)),
        "python": (True, 2**100, 0.1, -0.0, float("inf"), 1 - 2j, "naïve"),
        "a": {"b": jnp.array([True, False])},
        "a.b": jnp.array([0.1], jnp.float64),
        "numpy": {3: np.array([1, 2], np.int64), 4: np.float64(0.1)},
        "__metadata__": jnp.zeros((0, 3), jnp.uint8),
    }


def test_version_1_still_opens():
    tree = checkpoint_of_version_1()
    blank = ft.tree.map(lambda x: ft.typeof(x) if isinstance(x, ft.Array) else x * 0, tree)
    assert_identical(ft.load(ROOT / "tests/data/checkpoint_v1.safetensors", like=blank), tree)


def test_a_checkpoint_restores_every_kind_of_leaf(tmp_path):
    tree = checkpoint_of_version_1() | {"one key": ft.random.key(5), "weak": jnp.array(1j)}
    ft.save(tmp_path / "run", tree)
    assert_identical(ft.load(tmp_path / "run", like=tree), tree)
    assert ft.load(tmp_path / "run")["moments.count"] == 7
    bits = safetensors.numpy.load_file(tmp_path / "run")["key"]
    assert bits.tolist() == [[1, 2], [3, 4]]


def test_a_resumed_run_is_identical(tmp_path):
    optimizer = ft.optim.adamw(ft.optim.cosine_decay_schedule(0.1, 6))

    @ft.jit
    def step(run):
        w, state, key, count = run
        key, noise = ft.random.split(key)
        updates, state = optimizer.update(w + ft.random.normal(noise, w.shape), state, w)
        return w + updates, state, key, count + 1

    start = jnp.ones(5), optimizer.init(jnp.ones(5)), ft.random.key(0), 0
    ft.save(tmp_path / "run.safetensors", halfway := step(step(start)))
    resumed = ft.load(tmp_path / "run.safetensors", like=start)
    assert_identical(step(step(resumed)), step(step(halfway)))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": jnp.ones(2), "b": 0, "c": 0}, "The file lacks 'c'"),
        ({"w": jnp.ones(2)}, "`like` lacks 'b'"),
        (
            {"w": jnp.ones(3), "b": 0},
            r"'w' is float32\[2\] in the file, but float32\[3\] in `like`",
        ),
        ({"w": jnp.ones(2, jnp.float16), "b": 0}, r"but float16\[2\] in `like`"),
        ({"w": jnp.ones(2), "b": ""}, "'b' is a Python int in the file, but a Python str"),
    ],
)
def test_a_tree_that_does_not_match(tmp_path, like, message):
    ft.save(tmp_path / "x", {"w": jnp.ones(2), "b": 1})
    with pytest.raises(ValueError, match=message):
        ft.load(tmp_path / "x", like=like)


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("x.npy", {"a": 1}, "holds one array"),
        ("x.npz", {"a": ft.random.key(0)}, "'a' of `x` is a random key"),
        ("x.npz", {"a": np.array([{}])}, "never pickles"),
        ("x.safetensors", {"a": [len]}, "'a.0' of `x` is a builtin"),
        ("x.safetensors", {"a": np.array(["text"])}, "'a' holds <U4"),
    ],
)
def test_what_cannot_be_saved_leaves_no_file(tmp_path, name, x, message):
    with pytest.raises(TypeError, match=message):
        ft.save(tmp_path / name, x)
    assert not os.listdir(tmp_path)


def test_bad_arguments(tmp_path):
    ft.save(path := tmp_path / "x.npy", jnp.ones(2))
    with pytest.raises(ValueError, match="`format` must be one of"):
        ft.save(path, 1, "gguf")
    with pytest.raises(ValueError, match=r"`format` is 'npz', but it is a \.npy"):
        ft.load(path, "npz")
    with pytest.raises(TypeError, match="The file comes first"):
        ft.save({"w": 1}, path)
    with pytest.raises(FileNotFoundError, match=r"absent.x\.npy"):
        ft.save(tmp_path / "absent" / "x.npy", 1)
    with pytest.raises(ft.errors.TracedValueError):
        ft.jit(lambda x: ft.save(path, x))(1.0)
    assert ft.load(path).tolist() == [1, 1]


@pytest.mark.parametrize("format", FORMATS)
def test_every_truncation_is_refused(tmp_path, format):
    ft.save(stream := io.BytesIO(), jnp.arange(5.0), format)
    for length in range(len(stream.getvalue())):
        (tmp_path / "cut").write_bytes(stream.getvalue()[:length])
        with pytest.raises(ValueError, match=r"Cannot load .*cut"):
            ft.load(tmp_path / "cut")


def zipped(name, data, claimed=None):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
        archive.infolist()[0].file_size = claimed or len(data)
    return stream.getvalue()


def one_tensor(shape, end, dtype="F32", **record):
    metadata = {"functrace": json.dumps(record)} if record else {}
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}
    return safetensors_bytes({"__metadata__": metadata, "x": entry}, bytes(8))


def described(shape, code="<f4"):
    return npy_bytes(str({"descr": code, "fortran_order": False, "shape": shape}), bytes(8))


REFUSED = {
    "npy shape": (described((2**28,)), "promises 1073741824 bytes of data, but 8 follow"),
    "npy negative": (described((-1, -2)), "impossible shape"),
    "npy header length": (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{}", "header is damaged"),
    "npy objects": (described((1,), "|O"), "never unpickles"),
    "npz shape": (zipped("x.npy", described((2**28,))), "promises"),
    "npz directory": (zipped("x.npy", described((2**28,)), claimed=2**31), "promises"),
    "npz objects": (zipped("x.npy", described((1,), "|O")), "never unpickles"),
    "torch": (zipped("model/data.pkl", pickle.dumps({})), "torch.save"),
    "pickle": (pickle.dumps(np.ones(2)), "never unpickles"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "header length": (struct.pack("<Q", 2**26) + b"{}", "damaged"),
    "offsets": (one_tensor([2**28], 2**30), "damaged"),
    "shape": (one_tensor([2**28], 8), "damaged"),
    "type": (one_tensor([8], 8, "F8_E4M3"), "'x' holds F8_E4M3"),
    "later version": (one_tensor([2], 8, version=2), "format version 2"),
    "record": (one_tensor([2], 8, version=1, pairs={"x": "key"}), "metadata is damaged"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_bad_file_is_refused_in_little_memory(tmp_path, kind):
    contents, message = REFUSED[kind]
    (tmp_path / "x").write_bytes(contents)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            ft.load(tmp_path / "x")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("in_memory", [False, True])
def test_any_flipped_bit_of_an_archives_directory_is_harmless_or_named(tmp_path, in_memory):
    np.savez(path := tmp_path / "a.npz", é=np.ones(2))
    whole = path.read_bytes()
    for bit in range(8 * whole.index(b"PK\x01\x02"), 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            ft.load(io.BytesIO(damaged) if in_memory else path)
        except ValueError as error:
            assert ("the file" if in_memory else "a.npz") in str(error)


def test_numpy_namespace_shares_the_reader(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(ValueError, match="never unpickles"):
        jnp.load(tmp_path / "objects.npy", allow_pickle=True)
    with open(tmp_path / "two", "w+b") as file:
        jnp.save(file, np.array([0.1]))
        jnp.save(file, [1, 2])
        file.seek(0)
        assert_holds(jnp.load(file), np.float32([0.1]))
        assert_holds(jnp.load(file), np.int32([1, 2]))
    jnp.savez(tmp_path / "both", jnp.ones(2), names=["a"])
    with jnp.load(tmp_path / "both.npz") as archive:
        assert archive.files == ["names", "arr_0"] and archive["names"].tolist() == ["a"]


@posix
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_leaves_the_old_file(tmp_path, format):
    import resource

    ft.save(path := tmp_path / f"x.{format}", old := jnp.arange(3))
    new, limits = jnp.zeros(2**19), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            ft.save(path, new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert_identical(ft.load(path, like=old), old)
    assert os.listdir(tmp_path) == [path.name]


KILLED_WHILE_SAVING = """
import resource, signal, sys, numpy, functrace
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system now kills us in the middle of a write
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
functrace.save(sys.argv[1], numpy.zeros(2**20))
"""


@posix
def test_a_kill_leaves_the_old_file(tmp_path):
    ft.save(path := tmp_path / "x.safetensors", old := jnp.arange(3))
    assert run_python("-c", KILLED_WHILE_SAVING, path).returncode < 0
    assert [file.stat().st_size for file in tmp_path.glob(".*.partial")] == [2**20]
    assert_identical(ft.load(path, like=old), old)


@posix
def test_saving_keeps_links_and_permissions(tmp_path):
    ft.save(real := tmp_path / "real.npy", 1)
    real.chmod(0o640)
    (link := tmp_path / "latest.npy").symlink_to(real)
    ft.save(link, 2)
    assert link.is_symlink() and ft.load(real) == 2 and real.stat().st_mode & 0o777 == 0o640

"""Saving and loading: against NumPy's and safetensors' own readers and writers."""

import collections
import dataclasses
import errno
import functools
import gzip
import io
import json
import os
import pickle
import struct
import tempfile
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import functrace as ft
import functrace.numpy as jnp
from functrace._files import checkpoints
from functrace.core import dtypes
from tests.support.processes import ROOT, posix, run_python

FORMATS = ["npy", "npz", "safetensors"]
TYPES = sorted(dtypes.NUMERIC - dtypes.NARROW, key=str)
Moments = collections.namedtuple("Moments", "count mean")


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
    """What the checkpoints in tests/data hold. Neither may ever change."""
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


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_still_opens(version):
    tree, path = checkpoint_of_version_1(), ROOT / f"tests/data/checkpoint_v{version}.safetensors"
    blank = ft.tree.map(lambda x: ft.typeof(x) if isinstance(x, ft.Array) else x * 0, tree)
    assert_identical(ft.load(path, like=blank), tree)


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
    with pytest.raises(FileNotFoundError, match=r"absent\W+x\.npy"):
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
    "type": (one_tensor([16], 8, "F4"), "'x' holds F4"),
    "later version": (one_tensor([2], 8, version=3), "format version 3"),
    "no checksum": (one_tensor([2], 8, version=2), "metadata is damaged"),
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


@posix
@pytest.mark.parametrize("save", [ft.save, jnp.save, jnp.savez])
def test_a_write_protected_file_is_kept(save):
    user, x = os.geteuid(), np.ones(2)
    with tempfile.TemporaryDirectory() as folder:
        save(path := os.path.join(folder, "x.npz" if save is jnp.savez else "x.npy"), x)
        if user == 0:  # root may write anything, but must not take the file from its owner
            os.chown(folder, 65534, -1)
            os.chown(path, 65534, 65534)
            save(path, x)
            assert os.stat(path)[4:6] == (65534, 65534)
        os.chmod(path, 0o444)
        before = os.stat(path)
        os.seteuid(user or 65534)
        try:
            with pytest.raises(PermissionError):
                save(path, 2 * x)
        finally:
            os.seteuid(user)
        assert os.stat(path) == before and len(os.listdir(folder)) == 1


def saved(x, format=None):
    ft.save(stream := io.BytesIO(), x, format)
    return stream.getvalue()


@pytest.mark.parametrize("format", ["npz", "safetensors"])
def test_no_flipped_bit_changes_what_loads(tmp_path, format):
    tree = {"a": jnp.arange(3), "b": jnp.ones((1, 2))}
    if format == "safetensors":
        tree |= {"key": ft.random.key(1), "step": 7}
    whole = saved(tree, format)
    with open(tmp_path / "x", "wb", buffering=0) as file:
        for place in range(len(whole)):
            for bit in place % 8, (place + 3) % 8:
                file.seek(0)
                file.write(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
                try:
                    found = ft.load(tmp_path / "x")
                except ValueError:
                    continue
                assert_identical(found, tree)


def test_a_long_member_of_an_archive_cannot_shrink_or_hide_another():
    whole = saved({"a": np.ones(9000), "b": np.ones(2)}, "npz")
    comment = whole.index(b"PK\x01\x02") + 33  # the high byte of its length
    for damaged in (
        whole.replace(b"(9000,", b"(1000,"),
        whole[:comment] + b"\1" + whole[comment + 1 :],
    ):
        with pytest.raises(ValueError, match="damaged"):
            ft.load(io.BytesIO(damaged))


def test_another_tool_may_write_a_checkpoint_again(tmp_path):
    ft.save(path := tmp_path / "x", tree := {"z": jnp.ones(2), "a": jnp.arange(3), "step": 1})
    with safetensors.safe_open(path, "np") as source:
        metadata = source.metadata() | {"format": "pt"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), tmp_path / "y", metadata)
    assert_identical(ft.load(tmp_path / "y", like=tree), tree)


FLOAT8 = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


@pytest.mark.parametrize("name", FLOAT8)
def test_8_bit_floats_survive(name):
    x = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).reshape(8, 32).T
    ((_, stored),) = safetensors.deserialize(saved(x))
    assert (stored["dtype"], stored["data"]) == (FLOAT8[name], x.tobytes())
    np.save(by_numpy := io.BytesIO(), x)
    files = [by_numpy.getvalue(), *(saved(x, format) for format in FORMATS)]
    results = [ft.load(io.BytesIO(file), like=x) for file in files]
    results += [np.load(io.BytesIO(files[1])), ft.load(io.BytesIO(files[1]))]
    results += ft.load(io.BytesIO(safetensors.numpy.save({"x": x.copy()}))).values()
    for found in results:
        assert (found.dtype, found.shape, found.tobytes()) == (x.dtype, x.shape, x.tobytes())


@pytest.mark.parametrize(
    "name", ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float4_e2m1fn", "int4"]
)
def test_types_that_safetensors_lacks_survive_as_bytes(name, tmp_path):
    x = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).reshape(8, 32).T
    ((_, stored),) = safetensors.deserialize(saved(x))
    assert (stored["dtype"], stored["data"]) == ("U8", x.tobytes())
    for format in "safetensors", "sharded":
        ft.save(path := tmp_path / format, {"x": x}, format)
        for found in ft.load(path)["x"], ft.load(path, like={"x": x})["x"]:
            assert (found.dtype, found.shape, found.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_bytes_without_a_type_do_not_load_silently():
    with pytest.warns(UserWarning, match="raw bytes"):
        assert ft.load(io.BytesIO(described((8,), "<V1"))).tobytes() == bytes(8)


AWKWARD = {
    "surrogates": ({"\udc80": np.ones(1), "\\udc80": "\udc80"}, FORMATS[1:]),
    "surrogate pair": ({"a": "\ud83d\ude00"}, ["npz"]),
    "NUL in a key": ({"a\0b": np.ones(1), "a\0c": np.zeros(1)}, ["safetensors"]),
    "NUL in text": ({"a": "b\0"}, ["safetensors"]),
    "long key": ({"k" * 70_000: np.ones(1)}, ["safetensors"]),
    "odd keys": ({"": "", "a/": 1, "a.npy": 2, "a": 3, 1: 4, "1": 5, None: 6}, FORMATS[1:]),
    "huge integer": ([-(7**9000)], ["safetensors"]),
    "nothing": ({"a": None}, FORMATS[1:]),
    "text": ("naïve", FORMATS),
    "deep": (functools.reduce(lambda x, _: [x], range(300), 1), FORMATS[1:]),
    "too deep": (functools.reduce(lambda x, _: [x], range(30_000), 1), []),
    "many fields": (np.zeros(1, [(f"field{n}", "f4") for n in range(700)]), FORMATS[:2]),
    "field names": (np.zeros(1, [("温度", "f4"), ("é\\", "i1")]), FORMATS[:2]),
    "narrow field": (np.zeros(1, [("a", ml_dtypes.float8_e5m2)]), []),
    "masked": (np.ma.array([1, 2], mask=[0, 1]), []),
}


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("kind", AWKWARD)
def test_what_save_accepts_loads(kind):
    tree, able = AWKWARD[kind]
    if kind == "surrogates" and os.sep == "\\":  # zipfile would turn the escape's \ into a /
        able = ["safetensors"]
    for format in FORMATS:
        if format in able:
            found = ft.load(io.BytesIO(saved(tree, format)), like=tree)
            assert ft.tree.all(ft.tree.map(lambda a, b: np.all(a == b), found, tree))
        else:
            with pytest.raises((TypeError, ValueError)):
                saved(tree, format)


def test_a_header_beyond_the_readers_limit_keeps_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_HEADER", 1000)
    ft.save(tmp_path / "x", "short")
    with pytest.raises(ValueError, match="has room for 1,000"):
        ft.save(tmp_path / "x", "é" * 200)
    assert ft.load(tmp_path / "x", like="") == "short"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("opener", "mode"), [(gzip.open, "wb"), (open, "ab")])
def test_streams_that_cannot_go_back(tmp_path, format, opener, mode):
    with opener(tmp_path / "x", mode) as stream:
        ft.save(stream, x := jnp.arange(5), format)
    with opener(tmp_path / "x", "rb") as stream:
        assert_identical(ft.load(stream, like=x), x)


def test_an_archive_may_hold_other_files(tmp_path):
    np.savez(path := tmp_path / "x.npz", w=np.ones(2, np.float32))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("meta.json", "{}")
    assert ft.load(path)["meta.json"] == b"{}"
    assert_identical(ft.load(path, like={"w": jnp.zeros(2)}), {"w": jnp.ones(2)})

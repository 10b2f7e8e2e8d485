"""Saving arrays as shards, and loading them onto other meshes."""

import json
import os

import numpy as np
import pytest

import functrace as ft
from functrace import P
from functrace._files import shards
from functrace.sharding import Mesh, NamedSharding
from tests.distributed import meshes

pytestmark = pytest.mark.usefixtures("devices")


def tree_on(count, *spec):
    sharding = NamedSharding(Mesh(ft.devices()[:count], "i"), P(*spec))
    wide = ft.numpy.arange(144, dtype="int64").reshape(12, 12) << 40
    keys = ft.random.split(ft.random.key(0), (12, 12))
    arrays = {"wide": wide, "keys": keys, "half": wide.astype("bfloat16"), "none": wide[:, :0]}
    return {**ft.device_put(arrays, sharding), "name": "run", "host": np.arange(3.0)}


@pytest.mark.parametrize("format", ["sharded", "safetensors"])
def test_every_leaf_loads_onto_another_mesh(format, tmp_path):
    ft.save(path := tmp_path / "run", tree_on(4, "i"), format)
    for like in tree_on(3, None, "i"), tree_on(2), tree_on(1, "i"):
        found = ft.load(path, like=like)
        for name, x in like.items():
            assert np.all(found[name] == x) and type(found[name]) is type(x)
        assert found["keys"].sharding.is_equivalent_to(like["keys"].sharding, 2)


def test_a_second_save_replaces_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", str(tmp_path / "run"))
    meshes.checkpoint_on_another_mesh()


def test_an_interrupted_save_changes_nothing(tmp_path, monkeypatch):
    def failing(path, created=shards.created):
        if path.endswith(shards.INDEX):
            raise OSError("the disk is full")
        return created(path)

    ft.save(old := tmp_path / "old", {"step": 1}, "sharded")
    monkeypatch.setattr(shards, "created", failing)
    for path in old, tmp_path / "new":
        with pytest.raises(OSError, match="disk is full"):
            ft.save(path, {"step": 2}, "sharded")
    assert ft.load(old) == {"step": 1} and not os.path.exists(tmp_path / "new")


def test_damage_is_reported(tmp_path):
    ft.save(path := tmp_path / "run", tree := tree_on(4, "i"), "sharded")
    index = json.loads((path / shards.INDEX).read_text())
    del index["leaves"][-1]["pieces"][1]
    (path / shards.INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match="json is damaged"):
        ft.load(path, like=tree)


def test_a_save_keeps_the_kind_of_the_checkpoint_that_it_replaces(tmp_path):
    ft.save(folder := tmp_path / "run.safetensors", {"step": 1}, "sharded")
    ft.save(folder, {"step": 2})
    ft.save(file := tmp_path / "single", {"step": 2})
    for path, format in (folder, "safetensors"), (file, "sharded"):
        with pytest.raises(OSError, match="cannot replace"):
            ft.save(path, {"step": 3}, format)
        assert ft.load(path) == {"step": 2}

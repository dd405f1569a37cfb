"""Which tensors `--load` finds in a model's file or folder."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from lossd.client import StorageError
from lossd.server.parameters.checkpoints.model_files import tensors_in

INDEX = "model.safetensors.index.json"


def write(path, *keys, **metadata):
    safetensors.numpy.save_file({key: np.zeros(2) for key in keys}, path, {"format": "pt", **metadata})


def write_index(path, weight_map, **metadata):
    path.write_text(json.dumps({"metadata": {"total_size": 32, **metadata}, "weight_map": weight_map}))


def keys_in(folder):
    return {str(file.relative_to(folder)): sorted(keys) for file, keys in tensors_in(folder).items()}


def assert_refused(path, culprit):
    with pytest.raises(StorageError, match=re.escape(str(culprit))):
        tensors_in(path)


@pytest.fixture
def sharded(tmp_path):
    write(tmp_path / "1.safetensors", "a")
    write(tmp_path / "2.safetensors", "b")
    write_index(tmp_path / INDEX, {"a": "1.safetensors", "b": "2.safetensors"})
    return tmp_path


def test_the_index_leaves_out_what_lies_beside_its_shards(sharded):
    for name in "consolidated", "optimizer", "model.fp16", "adapter_model":
        write(sharded / f"{name}.safetensors", "a", "other")
    assert keys_in(sharded) == {"1.safetensors": ["a"], "2.safetensors": ["b"]}


def test_the_config_outranks_the_single_file_which_outranks_the_index(sharded):
    write(sharded / "model.safetensors", "whole")
    write(sharded / "chosen.safetensors", "chosen")
    for name, keys in [
        (None, {"model.safetensors": ["whole"]}),
        ("chosen.safetensors", {"chosen.safetensors": ["chosen"]}),
        (INDEX, {"1.safetensors": ["a"], "2.safetensors": ["b"]}),
    ]:
        (sharded / "config.json").write_text(json.dumps({"transformers_weights": name}))
        assert keys_in(sharded) == keys


def test_an_adapter_with_its_config_comes_along(sharded):
    write(sharded / "adapter_model.safetensors", "lora")
    (sharded / "adapter_config.json").write_text("{}")
    assert keys_in(sharded) == {"1.safetensors": ["a"], "2.safetensors": ["b"], "adapter_model.safetensors": ["lora"]}


def test_the_shards_decide_what_they_hold_and_the_last_copy_wins(sharded):
    write(sharded / "1.safetensors", "b", "twice", "unlisted")
    write(sharded / "2.safetensors", "a", "twice")
    write_index(sharded / INDEX, {"b": "2.safetensors"} | dict.fromkeys(["a", "twice", "absent"], "1.safetensors"))
    assert keys_in(sharded) == {"1.safetensors": ["b", "unlisted"], "2.safetensors": ["a", "twice"]}


def test_a_folder_of_other_files_gives_them_all(sharded):
    (sharded / INDEX).unlink()
    write(sharded / "3.safetensors", "a")
    assert keys_in(sharded) == {"1.safetensors": ["a"], "2.safetensors": ["b"], "3.safetensors": ["a"]}


@pytest.mark.parametrize("lost", [INDEX, "2.safetensors"])
def test_links_of_the_hubs_cache_are_followed_and_a_broken_one_is_named(sharded, lost):
    blobs, snapshot = list(sharded.iterdir()), sharded / "snapshot"
    snapshot.mkdir()
    for blob in blobs:
        (snapshot / blob.name).symlink_to(f"../{blob.name}")
    assert keys_in(snapshot) == keys_in(sharded)
    (sharded / lost).unlink()
    assert_refused(snapshot, snapshot / lost)


def test_what_is_missing_or_cut_short_is_named(sharded):
    shard, empty = sharded / "2.safetensors", sharded / "empty"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(sharded, shard)
    shard.unlink()
    assert_refused(sharded, shard)
    assert_refused(shard, shard)
    empty.mkdir()
    assert_refused(empty, empty)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (INDEX, '{"weight_map": {"a": "1.safet'),
        (INDEX, "[]"),
        (INDEX, '{"weight_map": {}}'),
        (INDEX, '{"weight_map": ["1.safetensors"]}'),
        (INDEX, '{"weight_map": {"a": []}}'),
        (INDEX, '{"weight_map": {"a": "../1.safetensors"}}'),
        ("config.json", "{"),
        ("config.json", '{"transformers_weights": "/model.safetensors"}'),
    ],
)
def test_a_damaged_index_or_config_is_named(sharded, name, text):
    (sharded / name).write_text(text)
    assert_refused(sharded, sharded / name)


def test_tied_tensors_have_all_their_names(tmp_path):
    model, file = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in "abcd"}), tmp_path / "tied"
    model.b.weight = model.c.weight = model.a.weight
    safetensors.torch.save_model(model, file, {"format": "pt", "author": "me"})
    assert tensors_in(file) == {file: {"a.weight": ["a.weight", "b.weight", "c.weight"], "d.weight": ["d.weight"]}}


def test_the_ties_of_shards_may_be_in_their_index(sharded):
    write_index(sharded / INDEX, {"a": "1.safetensors", "b": "2.safetensors"}, head="b", shapes=[1])
    assert list(tensors_in(sharded).values()) == [{"a": ["a"]}, {"b": ["b", "head"]}]


def test_a_stored_tensor_outranks_a_tie(sharded):
    write(sharded / "1.safetensors", "a", b="a")
    assert list(tensors_in(sharded).values()) == [{"a": ["a"]}, {"b": ["b"]}]


@pytest.mark.parametrize("metadata", [{}, {"lossd.version": "1", "other": "1"}])
def test_other_metadata_is_no_tie(tmp_path, metadata):
    write(file := tmp_path / "file", "pt", "1", **metadata)
    assert tensors_in(file) == {file: {"pt": ["pt"], "1": ["1"]}}

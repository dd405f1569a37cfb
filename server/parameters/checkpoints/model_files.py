"""Which tensors a model's file or folder holds, and under which names. Only headers are read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lossd.protos.errors import StorageError, quoted

from .tensor_files import reading

type Tensors = dict[Path, dict[str, list[str]]]

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def tensors_in(path: Path) -> Tensors:
    """Each file to read, and in it each tensor's key with all of its names: the key, and then those tied to it.

    A folder gives what `transformers` loads from it. If that would find no weights, it gives all its safetensors files.
    """
    with reading(str(path)):
        if not path.is_dir():
            return _tensors_of([path])
        if weights := _weights_in(path):
            model = _tensors_of_index(weights, path) if weights.suffix == ".json" else _tensors_of([weights])
            has_adapter = (path / _ADAPTER_CONFIG).exists() and (path / _ADAPTER).exists()
            return model | (_tensors_of([path / _ADAPTER]) if has_adapter else {})
        if files := sorted(path.glob("*.safetensors")):
            return _tensors_of(files)
    raise StorageError(f"the folder {path} holds no .safetensors file.")


def _weights_in(folder: Path) -> Path | None:
    """The model's one file, or the index of its shards. A broken link counts last, so that an error names it."""
    config = folder / "config.json"
    if os.path.lexists(config) and (name := _json_object(config).get("transformers_weights")) is not None:
        return _file_in(folder, name, named_by=config)
    if (folder / _WEIGHTS).is_file():
        return folder / _WEIGHTS
    return next(filter(os.path.lexists, [folder / _INDEX, folder / _WEIGHTS]), None)


def _tensors_of_index(index: Path, folder: Path) -> Tensors:
    """As in `transformers`, the index chooses the shards, but all that they hold counts, and the last copy wins."""
    content = _json_object(index)
    weight_map, metadata = content.get("weight_map"), content.get("metadata") or {}
    if not (weight_map and isinstance(weight_map, dict) and isinstance(metadata, dict)):
        raise StorageError(f"{index} cannot be read: it is no index of shards, with a weight_map and metadata.")
    shards = sorted({_file_in(folder, name, named_by=index) for name in weight_map.values()}, key=str)
    headers = {shard: _header(shard) for shard in shards}
    last_shard = {key: shard for shard, (keys, _) in headers.items() for key in keys}
    for shard, (keys, own_metadata) in headers.items():
        headers[shard] = [key for key in keys if last_shard[key] == shard], metadata | own_metadata
    return _with_ties(headers)


def _tensors_of(files: list[Path]) -> Tensors:
    return _with_ties({file: _header(file) for file in files})


def _with_ties(headers: Mapping[Path, tuple[list[str], dict[str, Any]]]) -> Tensors:
    """`safetensors.torch.save_model` stores tied tensors once, with `{dropped name: kept key}` in the metadata."""
    tensors = {file: {key: [key] for key in keys} for file, (keys, _) in headers.items()}
    taken = {"format"}.union(*tensors.values())
    for file, (_, metadata) in headers.items():
        if any(name.startswith("lossd.") for name in metadata):
            continue
        for name, key in sorted(metadata.items()):
            if name not in taken and isinstance(key, str) and key in tensors[file]:
                tensors[file][key].append(name)
                taken.add(name)
    return tensors


def _file_in(folder: Path, name: object, *, named_by: Path) -> Path:
    """Links are not resolved, since those in Hugging Face's cache lead out of the folder."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise StorageError(f"{named_by} names {quoted(name)}, which is no file in its folder.")
    return folder / name


def _header(file: Path) -> tuple[list[str], dict[str, Any]]:
    """Its keys in the order of their data, and its metadata. `open` comes first, since its errors give the cause."""
    with reading(str(file)), file.open("rb"), safe_open(file, "numpy") as tensors:
        return tensors.offset_keys(), tensors.metadata() or {}


def _json_object(file: Path) -> dict[str, Any]:
    with reading(str(file)):
        if not isinstance(content := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    return content

"""The checkpoint format, without a server."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from xxhash import xxh3_64_hexdigest

from lossd.client import StorageError
from lossd.protos.tensors import Spec
from lossd.server.parameters.checkpoints.format import BLOCK_BYTES, Entry, Origin, Reader, Writer

ENTRIES = [Entry("r", "t", "r/t", {"sum": "r/t/sum"}, True, "adagrad", 3), Entry("r", "mask", "r/mask")]
ARRAYS = {"r/mask": np.array([True, False, True]), "r/t": np.float32([[1, 2]]), "r/t/sum": np.float32([[3, 4]])}


def write(path, entries=ENTRIES, arrays=ARRAYS, **origin):
    with path.open("wb") as file:
        specs = {key: Spec(array.shape, array.dtype) for key, array in arrays.items()}
        writer = Writer(file, Origin("r", "last", "id", **origin), entries, specs)
        for key in writer.specs:
            data = arrays[key].reshape(-1).view(np.uint8)
            for start in range(0, len(data), BLOCK_BYTES):
                writer.write(key, data[start : start + BLOCK_BYTES])
        writer.finish()
    return path


def read(path):
    """All that a load takes from a file."""
    with Reader(path, "it") as reader:
        return (
            reader.origin,
            reader.entries,
            reader.specs,
            [each.tobytes() for each in reader.blocks_of(reader.entries)],
        )


def test_every_single_bit_flip_is_refused(tmp_path):
    path = write(tmp_path / "file")
    data = path.read_bytes()
    assert read(path)[1] == ENTRIES
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            for bit in range(8):
                file.seek(place)
                file.write(bytes([byte ^ 1 << bit]))
                with pytest.raises(StorageError):
                    read(path)
            file.seek(place)
            file.write(bytes([byte]))
    assert read(path)[1] == ENTRIES


def test_blocks_that_have_changed_places_are_refused(tmp_path, rng):
    path = write(tmp_path / "file", [Entry("r", "t", "t")], {"t": rng.integers(256, size=2 * BLOCK_BYTES, dtype="u1")})
    data = path.read_bytes()
    path.write_bytes(data[: -2 * BLOCK_BYTES] + data[-BLOCK_BYTES:] + data[-2 * BLOCK_BYTES : -BLOCK_BYTES])
    with pytest.raises(StorageError, match="the tensor 't' is damaged: block 0"):
        read(path)


def test_another_program_can_check_a_file_as_the_manual_says(tmp_path, rng):
    array = rng.standard_normal(300_000)
    path = write(tmp_path / "file", [Entry("r", "t", "t")], {"t": array})
    with safe_open(path, "numpy") as file:
        metadata, data = file.metadata(), file.get_tensor("t").tobytes()
    assert data == array.tobytes()
    blocks = xxh3_64_hexdigest(data[: 2**21]) + xxh3_64_hexdigest(data[2**21 :])
    assert json.loads(metadata["lossd.checksums"]) == {"t": blocks}
    header, checksum = path.read_bytes()[: -len(data)], metadata["lossd.header_checksum"]
    assert xxh3_64_hexdigest(header.replace(checksum.encode(), b"0" * 16)) == checksum


def test_a_file_that_is_cut_short_while_it_is_open_is_refused(tmp_path):
    save_file({"t": np.ones(10_000)}, path := tmp_path / "file")
    with Reader(path, "it") as reader:
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(StorageError, match="cut short"):
            list(reader.blocks("t"))


def test_what_the_kernels_could_not_use_is_refused(tmp_path):
    for changes, message in [
        ({"parts": 3}, "one of 3 parts"),
        ({"arrays": ARRAYS | {"r/t/sum": np.float32([3])}}, "the state of 't' does not match it"),
        ({"entries": [ENTRIES[1]._replace(trainable=True)]}, "is trainable, but has the type bool"),
    ]:
        with pytest.raises(StorageError, match=message):
            read(write(tmp_path / "file", **changes))

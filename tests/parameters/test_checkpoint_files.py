"""The checkpoint format, without a server."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from xxhash import xxh3_64_hexdigest

from lossd.client import StorageError
from lossd.protos.parameters_pb2 import SaveInfo
from lossd.protos.saves import current
from lossd.protos.shards import WHOLE, Shard
from lossd.protos.tensors import Spec
from lossd.server.parameters.checkpoints.format import BLOCK_BYTES, Entry, FileReader, Origin, Writer
from lossd.server.parameters.checkpoints.regrouping import open_parts

ENTRIES = [Entry("r", "t", "r/t", {"sum": "r/t/sum"}, True, "adagrad", 3), Entry("r", "mask", "r/mask")]
ARRAYS = {"r/mask": np.array([True, False, True]), "r/t": np.float32([[1, 2]]), "r/t/sum": np.float32([[3, 4]])}


def write(path, entries=ENTRIES, arrays=ARRAYS, **origin):
    with path.open("wb") as file:
        specs = {key: Spec(array.shape, array.dtype) for key, array in arrays.items()}
        writer = Writer(file, Origin("r", "last", **origin), entries, specs)
        for key in writer.specs:
            data = arrays[key].reshape(-1).view(np.uint8)
            for start in range(0, len(data), BLOCK_BYTES):
                writer.write(key, data[start : start + BLOCK_BYTES])
        writer.finish()
    return path


def read(path):
    """All that a load takes from a file."""
    with FileReader(path, "it") as reader:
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
    with FileReader(path, "it") as reader:
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(StorageError, match="cut short"):
            list(reader.blocks("t"))


def test_what_the_kernels_could_not_use_is_refused(tmp_path):
    for changes, message in [
        ({"parts": 3}, "does not have shard 0/3's rows of 'mask'"),
        ({"arrays": ARRAYS | {"r/t/sum": np.float32([3])}}, "the state of 't' does not match it"),
        ({"entries": [ENTRIES[1]._replace(trainable=True)]}, "is trainable, but has the type bool"),
    ]:
        with pytest.raises(StorageError, match=message):
            read(write(tmp_path / "file", **changes))


def write_parts(folder, arrays, count):
    """Gives the function that finds each."""
    entries = [Entry("r", key, key, whole_shape=array.shape) for key, array in arrays.items()]
    for shard in Shard.all(count):
        own = {key: shard.part(array).copy() for key, array in arrays.items()}
        write(folder / f"{shard.index}-{count}", entries, own, part=shard.index, parts=count)
    return lambda shard: folder / f"{shard.index}-{shard.count}"


@pytest.mark.parametrize(("saved", "loaded"), [(1, 3), (3, 1), (3, 2), (3, 3), (2, 4), (4, 6)])
def test_a_shard_reads_its_rows_from_any_parts_and_no_block_twice(tmp_path, rng, monkeypatch, saved, loaded):
    shapes = [(), (0, 3), (5, 0), (2, 3), (300_001,), (70_001, 3, 5), (5, 300_007), (23, 50_001)]
    arrays = {str(shape): rng.integers(2**62, size=shape) for shape in shapes}
    path_of, reads, read_block = write_parts(tmp_path, arrays, saved), Counter(), FileReader.read_block

    def counted(file, key, index, block):
        reads[file.shard.index, key, index] += 1
        read_block(file, key, index, block)

    monkeypatch.setattr(FileReader, "read_block", counted)
    for shard in Shard.all(loaded):
        reads.clear()
        with open_parts(path_of, saved, shard, "it") as reader:
            for key, array in arrays.items():
                assert (reader.whole_specs[key].shape, reader.specs[key].shape) == (
                    array.shape,
                    shard.part(array).shape,
                )
                assert b"".join(each.tobytes() for each in reader.blocks(key)) == shard.part(array).tobytes()
        assert set(reads.values()) == {1}
        assert len({part for part, *_ in reads}) == saved // math.gcd(saved, loaded)


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    path_of = write_parts(tmp_path, {"t": np.arange(6.0)}, 2)
    first, second = map(path_of, Shard.all(2))
    with pytest.raises(StorageError, match="part 1/2 of it holds the rows of shard 0/2"):
        open_parts(lambda _: first, 2, WHOLE, "it")
    write(second, [Entry("r", "t", "t", whole_shape=[6])], {"t": np.arange(3.0)}, part=1, parts=2, id="another")
    with pytest.raises(StorageError, match="part 1/2 of it is not from the same save"):
        open_parts(path_of, 2, WHOLE, "it")


def part(number, *indices, committed=False):
    return SaveInfo(
        checkpoint="c", number=number, count=2, part_bytes=dict.fromkeys(indices, 1), is_committed=committed
    )


SINGLE = SaveInfo(checkpoint="c", count=1, part_bytes={0: 1}, is_committed=True)


@pytest.mark.parametrize(
    ("folders", "winner"),
    [
        ([[part(5, 0)], []], None),
        ([[part(5, 0)], [part(5, 1)]], 5),
        ([[part(5, 0, committed=True)], []], 5),
        ([[part(5, 0, 1, committed=True), part(6, 0)]], 5),
        ([[part(6, 0, committed=True)], [part(5, 1, committed=True), part(6, 1)]], 6),
        ([[SINGLE, part(5, 1, committed=True)]], 0),
        ([[part(5, 0, committed=True)], [SINGLE, part(5, 1)]], 5),
    ],
    ids=["half", "all", "one lost", "died writing", "died committing", "single died removing", "died removing single"],
)
def test_which_save_is_the_checkpoint(folders, winner):
    assert {name: save.number for name, save in current(folders).items()} == ({} if winner is None else {"c": winner})

import numpy as np
import pytest

from lossd.protos.shards import Shard


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 24])
def test_every_row_lies_on_one_shard(rows, count):
    ids, found = np.arange(rows), []
    for shard in Shard.all(count):
        own = shard.part(ids)
        assert own.shape == shard.shape([rows])
        assert own.tolist() == ids[shard.holds(ids)].tolist() == shard.whole_ids(np.arange(len(own))).tolist()
        assert shard.local_ids(own).tolist() == list(range(len(own)))
        found += own.tolist()
    assert sorted(found) == ids.tolist()


def test_the_first_shard_holds_a_scalar():
    assert [(each.shape(()), each.part(np.array(5)).tolist()) for each in Shard.all(2)] == [((), 5), ((0,), [])]


@pytest.mark.parametrize("text", ["", "1", "2/2", "-1/2", "0/0", "0/2000", "a/b", "1/2/3"])
def test_what_is_no_shard_is_refused(text):
    with pytest.raises(ValueError, match="is not INDEX/COUNT"):
        Shard.parse(text)

"""The model of one server holds for three shards, to which some calls come twice, and of which one crashes first."""

import random

import pytest
from support.faults import Faults, repeat
from support.histories import History, check_long, check_short

from lossd.client import Conflict, NotFound, connect


class Repeats(Faults):
    patience = None

    def __init__(self, addresses, seed):
        super().__init__(addresses, run="", timeout=60)
        self._rng = random.Random(seed)

    def take(self, method, shard):
        return repeat if method != "Delete" and self._rng.random() < 0.1 else None  # which tells whether it deleted


def _state(table):
    return table and (table.lineage, table.steps, table.rows, table.value.tolist())


class ShardedHistory(History):
    shards, longest_hurry = 3, 0.015

    def connect(self):
        return Repeats(self.addresses, self.rng.random()).client

    def new_server(self, index):
        return super().new_server(index, "--shard", f"{index}/{self.shards}")

    def kill(self, job, name):
        self.end(self.servers[0])
        self.servers[0] = self.new_server(0).__enter__()
        with connect(shards=self.addresses, timeout=60) as newcomer:
            attempts = {each: newcomer.futures.attach(each) for each in "abcd"}
            for each, attempt in attempts.items():
                self.check_after_one_crash(attempt.exception(), self.tables.get(each), self.at_last_stop[0].get(each))
        self.restart(kept=1)

    def check_after_one_crash(self, error, table, at_last_stop):
        self.outcomes["crash of one", error and type(error).__name__] += 1
        if _state(table) != _state(at_last_stop):
            assert isinstance(error, Conflict)
            assert "shard 0" in str(error)
        elif not table:
            assert isinstance(error, NotFound)
        elif table.revisions == at_last_stop.revisions:
            assert error is None


def test_a_short_history(tmp_path_factory):
    check_short(ShardedHistory, 0, tmp_path_factory, length=250, restarts=2)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", range(1, 5))
def test_a_long_history(seed, tmp_path_factory):
    check_long(ShardedHistory, seed, tmp_path_factory)

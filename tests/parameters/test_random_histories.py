"""Random calls, stops and crashes against the model in `support/histories.py`."""

import pytest
from support.histories import History, check_long, check_short


@pytest.mark.parametrize("seed", [0, 1])
def test_a_short_history(seed, tmp_path_factory):
    check_short(History, seed, tmp_path_factory, length=300, restarts=3)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(2, 8))
def test_a_long_history(seed, tmp_path_factory):
    check_long(History, seed, tmp_path_factory)

import numpy as np
import pytest
import torch

from lossd.client import InvalidArgument
from lossd.client._checks import checked_flag


@pytest.mark.parametrize("kind", [bool, int, np.bool_, np.int64, np.array, torch.tensor])
@pytest.mark.parametrize("value", [False, True])
def test_a_flag_may_come_from_any_library(kind, value):
    assert checked_flag("restart", kind(value)) is value


def test_none_is_false():
    assert checked_flag("restart", None) is False


@pytest.mark.parametrize("value", ["false", "", b"0", np.str_("no"), 2, -1, 1.0, [], [False], np.ones(2, bool)])
def test_anything_else_is_refused(value):
    with pytest.raises(InvalidArgument, match="restart must be True or False; got "):
        checked_flag("restart", value)

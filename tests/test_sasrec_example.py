"""The SASRec example's reader, on the formats in which GroupLens ships MovieLens. `make examples` runs the rest."""

import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "sasrec.py"
RATINGS = [(2, 100 + item, 3.5, 978300760 - item) for item in range(10)] + [(7, 100, 5, 1), (7, 109, 4, 2)]
RATINGS += [(1, 103, 1, 20), (1, 101, 2, 30), (1, 102, 3, 10)]


@pytest.fixture(scope="module")
def read_histories():
    return runpy.run_path(str(EXAMPLE))["read_histories"]


@pytest.mark.parametrize(
    ("header", "separator", "newline"),
    [("", "\t", "\n"), ("", "::", "\n"), ("userId,movieId,rating,timestamp\r\n", ",", "\r\n")],
    ids=["u.data", "ratings.dat", "ratings.csv"],
)
def test_each_users_items_come_in_the_order_of_time(read_histories, tmp_path, header, separator, newline):
    path = tmp_path / "ratings"
    path.write_text(header + "".join(separator.join(map(str, each)) + newline for each in RATINGS))
    assert [each.tolist() for each in read_histories(path)] == [[3, 4, 2], list(range(10, 0, -1))]

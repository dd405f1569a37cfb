import secrets

import pytest
from support.tables import tidy_client

# Parts of tests' ids. The others run on shards only with `make test-long`.
ALWAYS_ON_SHARDS = "grad_scaler", "test_rows.py", "load_both_ways", "reference_resumes"


def pytest_generate_tests(metafunc):
    if "client" in metafunc.fixturenames:
        marks = [pytest.mark.long] * all(each not in metafunc.definition.nodeid for each in ALWAYS_ON_SHARDS)
        shards = [pytest.param("three_shards", marks=marks)] * ("calls" not in metafunc.fixturenames)  # of one server
        metafunc.parametrize("client", ["unix_server", *shards], indirect=True)


@pytest.fixture
def client(request):
    """With a run of the test's own."""
    with tidy_client(request.getfixturevalue(request.param).address, secrets.token_hex(4)) as client:
        yield client

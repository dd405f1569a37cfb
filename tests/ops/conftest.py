import pytest

from lossd.client import connect


@pytest.fixture(scope="session")
def client(request, device, way):
    address = "inprocess" if way == "inprocess" else request.getfixturevalue("device_server").address
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("LOSSD_DEVICE", "cpu")
        client = connect(address)
    with client:
        yield client

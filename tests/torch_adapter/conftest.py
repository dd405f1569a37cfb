import pytest
import torch
import torch._lazy.ts_backend

from lossd.client import connect


@pytest.fixture(scope="session")
def client(unix_server):
    with connect(unix_server.address) as client:
        yield client


@pytest.fixture(scope="session")
def other_device(real_gpu):
    if real_gpu and torch.cuda.is_available():
        return "cuda"
    torch._lazy.ts_backend.init()
    return "lazy"  # which every build of PyTorch has


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(unix_server):
    """Tells how many calls of ops the server has answered since it was last asked."""

    def total():
        unix_server.wait_until_idle()  # a call is counted after its answer is sent
        rpcs = "Forward", "Backward", "CrossEntropy"
        return sum(unix_server.metric("lossd_requests_total", rpc=rpc) for rpc in rpcs)

    seen = [total()]

    def since():
        seen.append(total())
        return seen[-1] - seen[-2]

    return since

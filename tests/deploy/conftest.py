import pytest
from support.clusters import api_server
from support.tools import DEPLOY, run


@pytest.fixture(scope="session")
def credentials(tmp_path_factory):
    """The folder that create-secrets fills for clients."""
    return tmp_path_factory.mktemp("credentials")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, credentials):
    """With the namespace and the Secrets that the manifests need."""
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        run(DEPLOY / "kubernetes/create-secrets", credentials, env=cluster.environment)
        yield cluster

import json
from pathlib import Path

import pytest
from support.tools import DEPLOY, run

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def services():
    return json.loads(run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json"))["services"]


def test_every_port_is_published_on_loopback_only(services):
    published = {name: {port.get("host_ip") for port in service["ports"]} for name, service in services.items()}
    assert published == {name: {"127.0.0.1"} for name in ("lossd", "prometheus", "grafana")}


def test_the_files_that_it_names_exist(services):
    build = services["lossd"]["build"]
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    paths = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert [path for path in [*paths, Path(build["context"], build["dockerfile"])] if not path.exists()] == []

"""The CPU image, on a read-only root and as its own user."""

import base64
import json
import os
import platform
import shutil
from subprocess import CalledProcessError

import psutil
import pytest
from support.images import built_image
from support.problems import assert_works
from support.servers import free_address
from support.tools import fetch, manifests, run

from lossd.client import connect

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1200)]  # the first test builds the image

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one level")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with built_image(tmp_path_factory.mktemp("image"), "cpu") as image:
        yield image


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    return {"/tmp": tmp_path / "tmp"}


@pytest.fixture
def addresses():
    return {"LOSSD_LISTEN": free_address(), "LOSSD_METRICS": free_address()}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_answers_as_its_own_user_is_healthy_and_ends_on_sigterm(image, addresses, folders):
    kind, *probe = image.config["Healthcheck"]["Test"]
    check_health = image.command(probe, addresses, folders)
    with image.serving(addresses, folders) as process, connect(addresses["LOSSD_LISTEN"]) as client:
        assert_works(client)
        assert psutil.Process(process.pid).uids() == (10001,) * 3
        assert os.statvfs(f"/proc/{process.pid}/root").f_flag & os.ST_RDONLY
        assert (kind, run(*check_health)) == ("CMD", "")
        process.terminate()
        assert process.wait(60) == 0
    with pytest.raises(CalledProcessError, match="Connection refused"):
        run(*check_health)


@on_x86
@pytest.mark.parametrize(("hidden", "levels"), [("", ["x86-64-v3", "x86-64-v4"]), ("-AVX512F", ["x86-64-v3"])])
def test_it_compiles_nothing_at_the_start_whatever_the_cpus_model(image, addresses, folders, hidden, levels):
    variables = {**addresses, "GLIBC_TUNABLES": f"glibc.cpu.hwcaps={hidden}"}
    with image.serving(variables, folders) as process, connect(addresses["LOSSD_LISTEN"]) as client:
        assert_works(client)
        assert psutil.Process(process.pid).environ()["NUMBA_CPU_NAME"] in levels
    assert contents(folders["/tmp"] / "cache") == contents(image.root / "opt/kernels")


def test_it_refuses_to_serve_the_network_unprotected(image, folders):
    with pytest.raises(CalledProcessError, match="--insecure"):
        run("timeout", "60", "unshare", "--net", *image.command(image.entry_point, {}, folders))


@pytest.mark.parametrize(("overlay", "kind"), [("base", "Deployment"), ("stateful", "StatefulSet")])
def test_it_serves_with_a_pods_settings_secrets_and_probes(
    image, cluster, credentials, addresses, tmp_path, monkeypatch, overlay, kind
):
    pod = manifests(overlay)[kind]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    secrets = {volume["name"]: volume["secret"] for volume in pod["volumes"] if "secret" in volume}
    folders = {mount["mountPath"]: tmp_path / mount["name"] for mount in container["volumeMounts"]}
    for folder in folders.values():  # as the kubelet makes them
        folder.mkdir()
        shutil.chown(folder, 0, pod["securityContext"]["fsGroup"])
        folder.chmod(0o2775)
        if secret := secrets.get(folder.name):
            stored = cluster.kubectl("get", "secret", secret["secretName"], "--namespace=lossd", "--output=json")
            for name, data in json.loads(stored)["data"].items():
                (folder / name).write_bytes(base64.b64decode(data))
                (folder / name).chmod(secret["defaultMode"])
    variables = {each["name"]: each.get("value", "lossd-stateful-0") for each in container["env"]}

    monkeypatch.setenv("LOSSD_TLS_CA", str(credentials / "ca.crt"))
    monkeypatch.setenv("LOSSD_TOKEN_FILE", str(credentials / "token"))
    with image.serving(variables | addresses, folders) as process, connect(addresses["LOSSD_LISTEN"]) as client:
        assert_works(client)
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert fetch(f"http://{addresses['LOSSD_METRICS']}{container[probe]['httpGet']['path']}") is not None
        process.terminate()
        assert process.wait(60) == 0

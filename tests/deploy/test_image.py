"""The CPU image, on a read-only root and as its own user."""

import base64
import contextlib
import json
import os
import platform
import re
import shutil
import sys
from subprocess import CalledProcessError

import numpy as np
import psutil
import pytest
from support.images import built_image
from support.networks import network_namespace
from support.problems import assert_works
from support.servers import free_address
from support.tools import fetch, manifests, run

from lossd.client import TLS, Unauthenticated, connect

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


@pytest.mark.parametrize(
    ("setting", "hosts"),
    [("bindv6only", ["127.0.0.1", "[::1]"]), ("conf/all/disable_ipv6", ["127.0.0.1"])],
    ids=["both stacks", "no IPv6"],
)
def test_its_own_addresses_answer_on_each_ip_stack(image, folders, setting, hosts):
    ask = """if True:
        import http.client, sys, lossd.client
        with lossd.client.connect(f"{sys.argv[1]}:50051") as client:
            (probe := http.client.HTTPConnection(f"{sys.argv[1]}:9464")).request("GET", "/readyz")
            print(client.is_serving(), probe.getresponse().status)
    """
    with network_namespace() as inside:
        run(*inside, "tee", f"/proc/sys/net/ipv6/{setting}", stdin="1")
        with image.serving({"LOSSD_INSECURE": "true"}, folders, inside):
            assert [run(*inside, sys.executable, "-c", ask, host) for host in hosts] == ["True 200\n"] * len(hosts)
            run(*inside, *image.command(["healthcheck"], {}, folders))


def test_it_finds_the_gpus_driver_where_gke_mounts_it(image, tmp_path):
    shutil.copy(next(image.root.glob("usr/lib/*/libz.so.1.*")), tmp_path / "libcuda.so.1")
    tmp_path.chmod(0o755)
    load = ["python", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    run(*image.command(load, {}, {"/usr/local/nvidia/lib64": tmp_path}))
    with pytest.raises(CalledProcessError, match="cannot open shared object"):
        run(*image.command(load, {}, {}))


@pytest.fixture
def pod(cluster, credentials, tmp_path, monkeypatch):
    """Gives a workload's container, and its variables and volumes as the kubelet would make them."""
    monkeypatch.setenv("LOSSD_TLS_CA", str(credentials / "ca.crt"))
    monkeypatch.setenv("LOSSD_TOKEN_FILE", str(credentials / "token"))

    def prepare(workload, ordinal=0):
        spec = workload["spec"]["template"]["spec"]
        [container] = spec["containers"]
        secrets = {volume["name"]: volume["secret"] for volume in spec["volumes"] if "secret" in volume}
        folders = {mount["mountPath"]: tmp_path / str(ordinal) / mount["name"] for mount in container["volumeMounts"]}
        for folder in folders.values():
            folder.mkdir(parents=True)
            shutil.chown(folder, 0, spec["securityContext"]["fsGroup"])
            folder.chmod(0o2775)
            if secret := secrets.get(folder.name):
                stored = cluster.kubectl("get", "secret", secret["secretName"], "--namespace=lossd", "--output=json")
                for name, data in json.loads(stored)["data"].items():
                    (folder / name).write_bytes(base64.b64decode(data))
                    (folder / name).chmod(secret["defaultMode"])
        fields = {
            "metadata.name": f"{workload['metadata']['name']}-{ordinal}",
            "metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal),
        }
        variables = {}
        for each in container["env"]:
            text = each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            variables[each["name"]] = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)
        return container, variables | {"LOSSD_LISTEN": free_address(), "LOSSD_METRICS": free_address()}, folders

    return prepare


def test_as_the_deployments_pod_it_needs_the_token_and_passes_its_probes(image, pod):
    container, variables, folders = pod(manifests("base")["Deployment"])
    with image.serving(variables, folders):
        with connect(variables["LOSSD_LISTEN"]) as client:
            assert_works(client)
        with connect(variables["LOSSD_LISTEN"], token="") as client, pytest.raises(Unauthenticated):
            assert_works(client)
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert fetch(f"http://{variables['LOSSD_METRICS']}{container[probe]['httpGet']['path']}") is not None


def test_as_the_stateful_sets_pod_it_keeps_parameters_over_a_restart(image, pod, rng):
    _, variables, folders = pod(manifests("stateful")["StatefulSet"])
    weight = rng.standard_normal((50, 8), np.float32)
    with image.serving(variables, folders) as process, connect(variables["LOSSD_LISTEN"]) as client:
        client.put("head", weight, trainable=True)
        process.terminate()
        assert process.wait(60) == 0
    with image.serving(variables, folders), connect(variables["LOSSD_LISTEN"]) as client:
        np.testing.assert_array_equal(client.get("head"), weight)


def test_as_the_sharded_sets_pods_it_spreads_a_table_and_keeps_it_over_a_restart(image, pod, credentials, rng):
    shards = manifests("sharded")["StatefulSet"]
    pods = [pod(shards, ordinal)[1:] for ordinal in range(shards["spec"]["replicas"])]
    tls = TLS(ca=credentials / "ca.crt", server_name=f"lossd-shards-0.{shards['spec']['serviceName']}.lossd.svc")
    weight = rng.standard_normal((50, 8), np.float32)
    for is_first in True, False:
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(image.serving(*each)) for each in pods]
            with connect(shards=[variables["LOSSD_LISTEN"] for variables, _ in pods], tls=tls) as client:
                if is_first:
                    client.put("head", weight, trainable=True)
                np.testing.assert_array_equal(client.get("head"), weight)
            for process in processes:
                process.terminate()
            assert [process.wait(60) for process in processes] == [0] * 4

"""A real Kubernetes API server on loopback, with no nodes."""

import contextlib
import json
import secrets
import subprocess

from .servers import eventually, free_address
from .tools import run, running


class Cluster:
    def __init__(self, folder):
        self.environment = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", *arguments, env=self.environment, stdin=stdin)

    def is_ready(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            return self.kubectl("get", "--raw", "/readyz") == "ok"
        return False


@contextlib.contextmanager
def api_server(folder):
    addresses = set()
    while len(addresses) < 3:
        addresses.add(free_address())
    store, peer, api = addresses
    token, key = secrets.token_hex(), folder / "signing.key"
    run("openssl", "genrsa", "-out", key)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{api}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peer}",
    ]
    apiserver = [
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={api.rpartition(':')[2]}",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # which would refuse a loopback address
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    with running("etcd", *etcd), running("kube-apiserver", *apiserver):
        cluster = Cluster(folder)
        eventually(cluster.is_ready, 120)
        yield cluster

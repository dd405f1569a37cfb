import json
from subprocess import CalledProcessError

import pytest
from support.tools import DEPLOY, SCHEMAS_PYTHON, manifests, run

pytestmark = pytest.mark.deploy

OVERLAYS = sorted(path.parent.name for path in DEPLOY.glob("kubernetes/*/kustomization.yaml"))
MODELS = {"monitoring.coreos.com/v1": "prometheus_operator.v1", "keda.sh/v1alpha1": "keda.v1alpha1"}


def validate(cluster, resource):
    """Custom resources against their operator's schema, and the others by a server-side dry run."""
    if module := MODELS.get(resource["apiVersion"]):
        check = f"from cloudcoil.models.{module} import {resource['kind']} as Model\n"
        check += "Model.model_validate_json(input(), strict=True, extra='forbid', by_name=False)"
        run(SCHEMAS_PYTHON, "-c", check, stdin=json.dumps(resource))
    else:
        flags = "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        cluster.kubectl("apply", *flags, "--filename=-", stdin=json.dumps(resource))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_resource_is_valid(cluster, overlay):
    for resource in manifests(overlay).values():
        assert resource["metadata"]["namespace"] == "lossd"
        validate(cluster, resource)


@pytest.mark.parametrize(
    ("overlay", "kind", "right", "wrong", "complaint"),
    [
        ("base", "Deployment", "readinessProbe", "readyProbe", "readyProbe"),
        ("base", "Deployment", '"runAsNonRoot": true', '"runAsNonRoot": false', "PodSecurity"),
        ("monitoring", "PodMonitor", "targetLabel", "target", "Extra inputs"),
        ("autoscaling", "ScaledObject", '"minReplicaCount": 2', '"minReplicaCount": "2"', "valid integer"),
    ],
)
def test_validation_notices_a_mistake(cluster, overlay, kind, right, wrong, complaint):
    with pytest.raises(CalledProcessError, match=complaint):
        validate(cluster, json.loads(json.dumps(manifests(overlay)[kind]).replace(right, wrong)))


def test_each_selector_picks_its_own_pods_and_the_monitor_picks_all():
    overlays = list(map(manifests, ["base", "stateful", "sharded"]))
    workloads = [each.get("Deployment") or each["StatefulSet"] for each in overlays]
    pods = [each["spec"]["template"]["metadata"]["labels"] for each in workloads]

    def picked(selector):
        return [labels for labels in pods if selector.items() <= labels.items()]

    for resources, own in zip(overlays, pods, strict=True):
        assert picked(resources["Service"]["spec"]["selector"]) == [own]
        assert picked(resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]) == [own]
        assert picked(resources["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]) == [own]
    assert picked(manifests("monitoring")["PodMonitor"]["spec"]["selector"]["matchLabels"]) == pods
    for each in overlays[1:]:
        assert each["StatefulSet"]["spec"]["serviceName"] == each["Service"]["metadata"]["name"]


def test_the_gpu_overlay_takes_the_cuda_image_and_a_gpu():
    [container] = manifests("gpu")["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"].endswith(":cuda")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_the_clusters_alerts_are_those_that_are_tested():
    folder = DEPLOY / "kubernetes/monitoring"
    assert (folder / "prometheus-rule.yaml").read_text() == run(folder / "copy-alerts"), "run copy-alerts"


def test_running_create_secrets_again_renews_only_the_servers_certificate(cluster, credentials):
    def secret(name):
        return cluster.kubectl("get", "secret", name, "--namespace=lossd", "--output=jsonpath={.data}")

    certificate, token, authority = secret("lossd-tls"), secret("lossd-token"), (credentials / "ca.crt").read_text()
    run(DEPLOY / "kubernetes/create-secrets", credentials, env=cluster.environment)
    assert secret("lossd-tls") != certificate
    assert (secret("lossd-token"), (credentials / "ca.crt").read_text()) == (token, authority)
    assert {path.stat().st_mode & 0o777 for path in credentials.iterdir()} == {0o600}

"""What the chart renders, and whether a real API server takes it.

That knows no custom resource, unless CISTERN_TEST_CRDS names a folder with their definitions.
"""

import json
import os
import re

import pytest
import yaml

from tests.conftest import REPOSITORY
from tests.deploy.chart import CHART, DEPLOY, NAMESPACE, Release, helm, load, run, selects
from tests.deploy.services import api_server

CRDS = os.environ.get("CISTERN_TEST_CRDS")
CUSTOM_KINDS = {"HTTPRoute", "InferencePool", "LeaderWorkerSet", "PrometheusRule", "ServiceMonitor"}

GROUP = {"multiNode": {"enabled": True}, "cache": {"existingClaim": "models"}}
PLACEMENT = {
    "nodeSelector": {"pool": "gpus"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
}
EVERY_OPTION = {
    **PLACEMENT,
    "image": {"repository": "cistern", "tag": "1", "pullPolicy": "Always", "pullSecrets": ["7"]},
    "revision": "1234567",
    "servedModelName": 'a "name": #1',
    "quantization": "int4",
    "kvCacheDtype": "int8",
    "host": "::",
    "strategy": {"type": "Recreate"},
    "gpus": 2,
    "resources": {"limits": {"memory": "4.5Gi"}, "requests": {"cpu": "500m"}},
    "cache": {"size": "1Ti", "storageClass": "fast", "accessMode": "ReadWriteMany"},
    "hubTokenSecret": "hub",
    "auth": {"existingSecret": "keys"},
    "tls": {"secret": "tls", "mutual": True},
    "service": {"type": "LoadBalancer", "httpPort": 443, "annotations": {"a": "1"}},
    "startupSeconds": 2000000,
    "disruptionBudget": {"maxUnavailable": "25%"},
    "autoscaling": {
        "enabled": True,
        "waitingRequests": 0.5,
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600}},
    },
    "metrics": {
        "prefix": "vllm:",
        "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
        "alerts": {"enabled": True, "labels": {"release": "monitoring"}},
        "dashboard": {"enabled": True},
    },
    "extraArgs": ["--max-model-len", "4096"],
    "extraEnv": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "podLabels": {"team": "7"},
    "podAnnotations": {"note": "true"},
    "priorityClassName": "system-cluster-critical",
    "serviceAccountName": "default",
}
EVERY_GROUP_OPTION = {
    "enabled": True,
    "workerPods": 3,
    "gpuMemory": "78GiB",
    "tlsSecret": "ranks",
    "scheduler": PLACEMENT,
}
MODES = {
    "default": {},
    "bare": {
        "auth": {"enabled": False},
        "disruptionBudget": {"enabled": False},
        "preStopSeconds": 0,
    },
    "own-cache": {"cache": {"size": "10Gi"}},
    "gpus": load(DEPLOY / "examples" / "gpus.yaml"),
    "every-option": EVERY_OPTION,
    "cpu-group": GROUP,
    "gpu-group": load(DEPLOY / "examples" / "multi-node.yaml"),
    "group-with-every-option": {**EVERY_OPTION, "multiNode": EVERY_GROUP_OPTION},
}


def kubectl(*words, stdin=""):
    return run("kubectl", "--namespace", NAMESPACE, *words, stdin=stdin)


def dry_run(objects):
    known = [thing for thing in objects if CRDS or thing["kind"] not in CUSTOM_KINDS]
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    output = kubectl("apply", *flags, "--filename", "-", stdin=yaml.safe_dump_all(known))
    assert output.count("created (server dry run)") == len(known)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its namespace admits only pods that meet the strictest Pod Security Standard."""
    folder = tmp_path_factory.mktemp("cluster")
    with api_server(folder) as config, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(config))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        kubectl("create", "namespace", NAMESPACE)
        kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        kubectl("create", "serviceaccount", "default")
        if CRDS:
            kubectl("create", "--filename", CRDS)
            kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield


@pytest.fixture(scope="module", params=MODES)
def release(request):
    return Release(MODES[request.param])


def test_api_server_accepts_the_objects_and_their_pods(cluster, release):
    dry_run([*release.objects, *release.pods])


@pytest.mark.parametrize("name", ["7", "true", "a.b", "x" * 53, "cistern-" + "y-" * 22 + "z"])
def test_any_release_name_leaves_room_for_what_controllers_add(cluster, name):
    release = Release(MODES["group-with-every-option"], name)
    dry_run([*release.objects, *release.pods])
    # A StatefulSet labels its pods with its own name and a hash.
    assert len(release.workload["metadata"]["name"] + "-999-0123456789") <= 63


@pytest.mark.parametrize("model", ["acme/tiny:Q4_K_M", "acme/tiny:Q8_0/tiny.gguf", "/m/tiny.gguf"])
def test_a_gguf_model_reaches_the_server_as_it_is_named(model):
    (pod,) = Release({"model": model}).pods
    assert pod["spec"]["containers"][0]["args"][0] == model


def test_api_server_refuses_what_is_wrong(cluster):
    with pytest.raises(RuntimeError, match="PodSecurity"):
        dry_run(Release({"securityContext": {"allowPrivilegeEscalation": True}}).pods)
    with pytest.raises(RuntimeError, match="unknown field"):
        dry_run(Release({"affinity": {"nodeAfinity": {}}}).objects)


def test_keys_are_random_and_outlast_an_upgrade(cluster):
    def keys_after(command, name, **values):
        notes = helm(command, name, values=values)
        (secret,) = re.findall(r"get secret (\S+)", notes)
        return json.loads(kubectl("get", "secret", secret, "--output=json"))["data"]

    first, other = keys_after("install", "first"), keys_after("install", "other")
    assert len({*first.values(), *other.values()}) == 6
    assert keys_after("upgrade", "first", replicas=2) == first


def test_selectors_pick_the_pods_that_they_are_for(release):
    def picked(selector):
        return [pod for pod in release.pods if selects(selector, pod)]

    server, *workers = release.pods
    assert picked(release["Service"]["spec"]["selector"]) == [server]
    if "PodDisruptionBudget" in release.kinds:
        selector = release["PodDisruptionBudget"]["spec"]["selector"]
        assert picked(selector["matchLabels"]) == release.pods

    is_annotated = server["metadata"]["annotations"].get("prometheus.io/scrape") == "true"
    assert is_annotated != ("ServiceMonitor" in release.kinds)
    if not is_annotated:
        selector = release["ServiceMonitor"]["spec"]["selector"]
        assert selects(selector["matchLabels"], release["Service"])

    if workers:
        policy = release["NetworkPolicy"]["spec"]
        assert picked(policy["podSelector"]["matchLabels"]) == workers
        calls, collectives = policy["ingress"]
        assert picked(calls["from"][0]["podSelector"]["matchLabels"]) == [server]
        assert picked(collectives["from"][0]["podSelector"]["matchLabels"]) == workers
        called = re.findall(rf"\.{NAMESPACE}:(\d+)", str(server["spec"]["containers"][0]["args"]))
        assert {port["port"] for port in calls["ports"]} == set(map(int, called))


def test_autoscaler_alone_sets_the_replicas(release):
    is_scaled = "HorizontalPodAutoscaler" in release.kinds
    assert is_scaled != ("replicas" in release.workload["spec"])
    if is_scaled:
        target = release["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
        assert target.pop("name") == release.workload["metadata"]["name"]
        assert target.items() <= release.workload.items()


@pytest.mark.parametrize("cache", [{"size": "1Gi"}, {"existingClaim": "models"}])
def test_an_update_stops_the_old_pod_first_unless_nodes_can_share_the_cache(cache):
    assert Release({"cache": cache}).workload["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    shared = Release({"cache": {**cache, "accessMode": "ReadWriteMany"}})
    assert "strategy" not in shared.workload["spec"]


def test_grace_period_fits_the_drain_and_workers_outlast_it():
    server, worker, _ = Release({**GROUP, "preStopSeconds": 7, "drainSeconds": 100}).pods
    assert "--drain-timeout=100" in server["spec"]["containers"][0]["args"]
    for pod, seconds in ((server, 7), (worker, 107)):
        assert pod["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] == seconds
        assert pod["spec"]["terminationGracePeriodSeconds"] == 117


def test_workers_get_the_gpus_and_none_of_the_clients_secrets():
    server, worker, *_ = map(json.dumps, Release(MODES["group-with-every-option"]).pods)
    assert '"nvidia.com/gpu": 2' in worker
    assert '"nvidia.com/gpu":' not in server
    for secret in ("api-keys", "admin-keys", "HF_TOKEN", '"secretName": "tls"'):
        assert secret in server
        assert secret not in worker


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": {}}, "set image.repository"),
        ({"replica": 2}, "replica"),
        ({"gpus": -1}, "gpus"),
        ({"model": "gpt2"}, "model"),
        ({"resources": {"limits": {"memory": None}}}, "memory"),
        ({"resources": {"limits": {"memory": "2048m"}}}, "memory"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"metrics": {"alerts": {"enabled": True}}}, "needs metrics.serviceMonitor"),
        ({"autoscaling": {"minReplicas": 5}}, "over autoscaling.maxReplicas"),
        ({"cache": {"size": "1Gi", "existingClaim": "a"}}, "not both"),
        ({"cache": {"size": "1Gi"}, "replicas": 2}, "ReadWriteMany"),
        ({"multiNode": {"enabled": True}}, "set cache.size"),
        ({**GROUP, "gpus": 1}, "needs multiNode.gpuMemory"),
        ({**MODES["gpu-group"], "resources": {"limits": {"memory": "17G"}}}, "16Gi or more"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        Release(values)


def test_chart_passes_lint_and_is_of_this_version():
    helm("lint", "--strict", values={})
    version = re.search(r"cistern VERSION (\S+)", (REPOSITORY / "CMakeLists.txt").read_text())[1]
    assert load(CHART / "Chart.yaml")["appVersion"] == version


def test_inference_pool_selects_the_servers_http_port(cluster):
    pool, route = yaml.safe_load_all((DEPLOY / "examples" / "inference-pool.yaml").read_text())
    pods = Release(GROUP).pods
    assert [p for p in pods if selects(pool["spec"]["selector"]["matchLabels"], p)] == pods[:1]
    port = {"name": "http", "containerPort": pool["spec"]["targetPorts"][0]["number"]}
    assert port in pods[0]["spec"]["containers"][0]["ports"]
    if CRDS:
        dry_run([pool, route])

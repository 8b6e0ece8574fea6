"""The real binaries, started with the command, arguments and environment that the chart renders."""

import json
import ssl
import threading
from contextlib import closing
from http.server import ThreadingHTTPServer

import pytest

from tests.deploy.chart import NAMESPACE, Release, run
from tests.deploy.network import NODE_ADDRESS
from tests.deploy.node import Pod
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.server import suspend, wait_for
from tests.scheduler.hub.mock_hub import MODEL, Fault, Handler, MockHub

COMPLETION = json.dumps({"prompt": "A cistern", "max_tokens": 3, "ignore_eos": True})


class HubForPods(MockHub):
    def listen(self, tls):
        server = ThreadingHTTPServer((NODE_ADDRESS, 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server, f"http://{NODE_ADDRESS}:{server.server_port}"


@pytest.fixture
def hub(model_dir):
    with closing(HubForPods()) as hub:
        hub.publish({path.name: path.read_bytes() for path in model_dir.iterdir()}, "v1")
        yield hub


@pytest.fixture
def hub_values(hub, node, small_values):
    node.secrets["hub"] = {"token": b"hf_only_for_tests"}
    return {
        **small_values,
        "model": MODEL,
        "revision": "v1",
        "hubTokenSecret": "hub",
        "extraEnv": [{"name": "HF_ENDPOINT", "value": hub.url}],
    }


def tls_secret(folder, name):
    """A certificate that is its own authority, for servers and clients alike."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ("-out", folder / "tls.crt", "-keyout", folder / "tls.key")
    run(*command.split(), "-addext", f"subjectAltName=DNS:{name}", *files)
    secret = {file: (folder / file).read_bytes() for file in ("tls.crt", "tls.key")}
    return {**secret, "ca.crt": secret["tls.crt"]}


def assert_completes(pod, **credentials):
    reply = pod.call("/v1/completions", COMPLETION, **credentials)
    assert reply.status == 200, reply.body
    assert reply.json()["usage"]["completion_tokens"] == 3


def test_default_pod_downloads_its_model_and_asks_for_its_keys(node, hub, hub_values):
    (pod,) = node.install(Release({**hub_values, "auth": {}, "servedModelName": "tiny"}))
    assert hub.requests[0].authorization == "Bearer hf_only_for_tests"
    api_key, admin_key = (node.secrets["cistern"][k].decode() for k in ("api-keys", "admin-keys"))
    assert pod.call("/v1/completions", COMPLETION).status == 401
    assert_completes(pod, key=api_key)
    assert pod.call("/v1/models", key=api_key).json()["data"][0]["id"] == "tiny"

    assert pod.call("/sleep", "", key=api_key).status in (401, 403)
    assert pod.call("/sleep", "", key=admin_key).status == 200
    assert pod.passes("liveness")
    assert not pod.passes("readiness")
    pod.terminate()
    assert pod.exit_status() == 0


def test_pod_that_is_deleted_while_it_downloads_ends_at_once(node, hub, hub_values):
    stall = threading.Event()
    hub.faults["model.safetensors"].append(Fault(cut_after=1000, hold=stall))
    (pod,) = node.start(Release(hub_values))
    wait_for(hub.ranges_sent, "the download to begin")
    assert not pod.passes("startup")
    pod.terminate()
    assert pod.exit_status() == 0
    assert len(hub.ranges_sent()) == 1
    stall.set()


def test_probes_pass_under_mutual_tls_but_clients_need_a_certificate(node, small_values):
    node.secrets["tls"] = tls_secret(node.folder, "cistern")
    values = {**small_values, "host": "::", "tls": {"secret": "tls", "mutual": True}}
    (pod,) = node.install(Release(values))
    tls = ssl.create_default_context(cafile=node.folder / "tls.crt")
    tls.check_hostname = False
    assert pod.call("/metrics", tls=tls).status == 200
    assert pod.call("/v1/completions", COMPLETION, tls=tls).status in (401, 403)
    tls.load_cert_chain(node.folder / "tls.crt", node.folder / "tls.key")
    assert_completes(pod, tls=tls)


def test_worker_pod_rejoins_from_a_new_address_and_the_group_drains(node, hub_values):
    node.secrets["ranks"] = tls_secret(node.folder, f"*.cistern-group.{NAMESPACE}")
    values = {
        **hub_values,
        "multiNode": {"enabled": True, "tlsSecret": "ranks"},
        "cache": {"size": "1Gi", "accessMode": "ReadWriteMany"},
        "extraArgs": ["--threads=1", f"--kv-cache-tokens={POOL_TOKENS}"],
    }
    server, survivor, victim = node.install(Release(values))
    expected = undisturbed(server, 4)

    with live_streams(server, 4) as choices:
        victim.kill()
        wait_for(lambda: not server.passes("readiness"), "the loss to be noticed")
        assert server.passes("liveness")
        assert survivor.passes("liveness")
        wait_for(lambda: server.metrics()("server_state", state="recovering"), "the metric")
        assert server.metrics()("server_state") == 1
        Pod(node, victim.manifest).wait_until_ready()
        server.wait_until_ready()
    assert choices == expected

    with live_streams(server, 4) as choices:
        server.terminate()
        wait_for(lambda: not server.passes("readiness"), "the drain to begin")
        assert server.passes("liveness")
    assert choices == expected
    assert server.exit_status() == 0


def test_pod_with_two_gpus_has_the_shared_memory_that_its_plan_asks_for(node, gpu_values):
    (pod,) = node.install(Release(gpu_values))
    assert [worker["device"] for worker in pod.status()["workers"]] == ["cuda:0", "cuda:1"]
    assert_completes(pod)


def test_worker_pod_has_a_rank_for_each_gpu_and_ends_with_any_of_them(node, gpu_values):
    group = {"enabled": True, "workerPods": 1, "gpuMemory": "4GiB"}
    server, worker = node.install(Release({**gpu_values, "multiNode": group, "drainSeconds": 1}))
    assert [rank["device"] for rank in server.status()["workers"]] == ["cuda:0", "cuda:1"]
    assert_completes(server)

    last_rank = worker.main_process().children()[-1]
    suspend(last_rank.pid)
    assert not worker.passes("liveness"), "a pod with a frozen rank must be restarted"

    last_rank.kill()
    assert worker.exit_status() != 0
    worker = Pod(node, worker.manifest)
    assert_completes(server)  # It waits in the queue for the new ranks.
    worker.terminate()
    assert worker.exit_status() == 0

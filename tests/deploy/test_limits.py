"""A server in a real cgroup far below the machine's memory, and with a small /dev/shm."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.cgroup import memory_cgroup, why_no_cgroups
from tests.deploy.chart import Release, run
from tests.e2e.cuda_server import CUDA_MODEL
from tests.e2e.models import random_tokens
from tests.e2e.server import GIB, MIB, wait_for


@pytest.fixture
def cgroups():
    if reason := why_no_cgroups():
        pytest.skip(reason)


def release_with(values, memory_mib, *flags):
    return Release(
        {
            **values,
            "resources": {"limits": {"memory": f"{memory_mib}Mi"}},
            "extraArgs": [*values["extraArgs"], *flags],
        }
    )


def refusal_of(node, release):
    pod, *_ = node.start(release)
    assert pod.exit_status() == 1
    return pod.log()


def load_heavily(pod):
    """With long scored prompts, and bodies at the edge of what it takes."""
    printed = wait_for(lambda: re.search(r"bodies of ([\d.]+) MiB", pod.log()), "the plan")
    body_bytes = float(printed[1]) * MIB
    context = pod.call("/v1/models").json()["data"][0]["max_model_len"]

    def send(seed):
        prompt = random_tokens(min(context, 1000) - 8, seed)
        body = {"prompt": prompt, "max_tokens": 8, "echo": True, "logprobs": 20}
        if seed % 2:
            body = {"prompt": "a b " * int(body_bytes * 0.9 / 4)}
        return pod.call("/v1/completions", json.dumps(body)).status

    with ThreadPoolExecutor(24) as clients:
        statuses = list(clients.map(send, range(24)))
    assert set(statuses[::2]) == {200}
    assert set(statuses[1::2]) <= {400, 413}


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_pod_fills_its_limit_and_is_not_killed(cgroups, node, small_values, num_ranks):
    release = release_with(small_values, 512, f"--tensor-parallel-size={num_ranks}")
    spec = release.workload["spec"]["template"]["spec"]  # The CPU needs no room in /dev/shm.
    spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}})
    spec["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    (pod,) = node.install(release)
    load_heavily(pod)
    metrics = pod.metrics()
    # An eighth is left for socket buffers, and 1/256 for page tables.
    assert metrics("memory_planned_bytes") == pytest.approx((512 - 64 - 2) * MIB, abs=MIB)
    assert metrics("worker_restarts_total") == 0


def test_limit_that_is_too_small_is_refused_with_the_sum_and_the_least_that_works(
    cgroups, node, small_values
):
    refusal = refusal_of(node, release_with(small_values, 64))
    assert re.search(r"weights [\d.]+ \+ kv_cache .* = [\d.]+ MiB", refusal)
    least_mib = int(re.search(r"a memory limit of (\d+)MiB", refusal)[1])
    assert "is too small" in refusal_of(node, release_with(small_values, least_mib - 1))
    (pod,) = node.install(release_with(small_values, least_mib))
    load_heavily(pod)


def test_worker_pod_refuses_its_rank_or_has_room_to_run_it(cgroups, node, small_values):
    def group_with(memory_mib):
        values = {**small_values, "multiNode": {"enabled": True, "workerPods": 1}}
        return release_with(values, memory_mib, "--kv-cache-tokens=4000000")

    refusal = refusal_of(node, group_with(500))
    takes, left = map(int, re.search(r"takes (\d+) MiB.* has (\d+) MiB left", refusal).groups())
    server, _ = node.install(group_with(500 + takes - left + 1))
    load_heavily(server)
    assert server.metrics()("worker_restarts_total") == 0


def test_budget_over_the_limit_is_refused_with_the_sum(cgroups, node, small_values):
    refusal = refusal_of(node, release_with(small_values, 256, "--memory=1GiB"))
    assert re.search(r"over the cgroup's limit of 256.0 MiB: weights .* = 102\d", refusal)


def test_cgroup_notices_a_kill(cgroups):
    with pytest.raises(AssertionError, match="OOM"), memory_cgroup(16 * MIB) as group:
        subprocess.run([*group.launcher, sys.executable, "-c", "b'x' * (64 << 20)"])


def test_dev_shm_that_is_too_small_for_nccl_is_refused_with_the_sum(node, gpu_values):
    release = Release(gpu_values)
    (shm,) = (each for each in release.pods[0]["spec"]["volumes"] if each["name"] == "shm")
    shm["emptyDir"]["sizeLimit"] = "255Mi"
    assert "2 ranks x 128.0 MiB = 256.0 MiB" in refusal_of(node, release)


def test_charts_least_memory_for_a_remote_gpu_covers_its_plan(build_dir, tmp_path):
    flags = ("--json", "--gpu-memory=78GiB", "--workers=192.0.2.10:7000,192.0.2.10:7001")
    model = CUDA_MODEL.write(tmp_path)
    plan = run(build_dir / "bin" / "cistern", "plan", model, "--kv-cache-tokens=4000000", *flags)
    assert max(host["total"] for host in json.loads(plan)["remote_hosts"]) < 1.75 * GIB

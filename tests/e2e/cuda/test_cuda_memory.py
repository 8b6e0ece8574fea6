"""What the CUDA worker takes from the GPU and asks of it, as the simulator counts it."""

import json
import subprocess
from dataclasses import replace

import grpc
import pytest

from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client
from tests.e2e.cuda_server import CUDA_MODEL, cuda_prompt, simulator_env
from tests.e2e.server import MIB, wait_for

PROMPT = cuda_prompt(20, seed=3)
ALLOCATIONS = ("device_allocations", "pinned_allocations")


def answer(server):
    return server.client.generate(PROMPT, max_tokens=4, **GREEDY)


def test_nothing_is_allocated_after_ready_and_a_step_is_one_round_trip(serve_cuda):
    # A new server, so that it meets every kind and size of step here for the first time.
    server = serve_cuda("--kv-cache-tokens", 144)
    penalties = {"repetition_penalty": 1.2, "logit_bias": {7: 1}, "top_k": 9, "min_p": 0.01}
    with server.counting() as counted:
        for length in (1, 2, 3, 5, 9, 17, 32):
            prompt = cuda_prompt(length, seed=length)
            server.client.generate(prompt, max_tokens=length % 2, prompt_logprobs={"top": 20})
        server.run_together(
            (PROMPT[index:], {"max_tokens": 30 + index, "ignore_eos": True, **rules})
            for index, rules in enumerate([GREEDY, penalties, {"top_p": 0.5}, {"logprobs": 20}])
        )
    assert server.metrics()("num_preemptions_total") > 0
    assert [counted[name] for name in ALLOCATIONS] == [0, 0]
    # A chunk that neither scores nor samples has nothing to download.
    assert counted["downloads"] <= counted["uploads"] == counted["waits"] == counted["steps"]

    (planned,) = server.plan["devices"]
    peak = server.counters()["peak_device_bytes"]
    libraries = planned["parts"]["libraries"]
    print(f"{counted['steps']} steps; peak {peak} of {planned['total']}, {libraries} for libraries")
    assert planned["total"] - libraries <= peak <= planned["total"]
    server.assert_within_plan()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(4, 2, 64), (7, 1, 64), (4, 1, 128), (8, 1, 128)],
)
def test_decode_step_is_one_graph_launch_and_reads_the_kv_once(
    serve_cuda, tmp_path, heads, kv_heads, head_size
):
    model = replace(
        CUDA_MODEL, layers=1, heads=heads, kv_heads=kv_heads, hidden_size=heads * head_size
    )
    server = serve_cuda(model=model.write(tmp_path))
    prompt, steps = cuda_prompt(600, seed=4), 5
    client = server.client
    client.generate(prompt, max_tokens=1)
    # The two have the same prefill, so the difference between them is decode steps.
    with server.counting() as short:
        client.generate(prompt, max_tokens=1, **GREEDY)
    with server.counting() as long:
        client.generate(prompt, max_tokens=1 + steps, **GREEDY)
    decode = {name: count - short.get(name, 0) for name, count in long.items()}
    for name in ("steps", "graph_launches", "uploads", "downloads", "waits"):
        assert decode[name] == steps, name
    assert decode["kernel_launches"] == 0

    token_bytes = 2 * kv_heads * head_size * 2
    attended = token_bytes * sum(len(prompt) + 1 + step for step in range(steps))
    read = sum(
        count
        for name, count in decode.items()
        if name.startswith("bytes_read") and ("AttendDecode" in name or "MergeRowPieces" in name)
    )
    print(f"{heads}/{kv_heads} heads of {head_size} read {read / attended:.3f} times their KV")
    assert attended <= read <= 1.15 * attended


def test_masked_step_keeps_its_graph_and_one_wait_and_allocates_nothing(cuda_server):
    with cuda_server.counting() as counted:
        cuda_server.client.generate(PROMPT, constraint={"regex": "[0-9]{20}"}, max_tokens=20)
    assert [counted[name] for name in ALLOCATIONS] == [0, 0]
    assert counted["graph_launches"] > 0
    assert counted["steps"] == counted["waits"] < counted["uploads"] <= 2 * counted["steps"]


def test_pool_takes_all_that_the_gpu_has_and_the_metrics_say_so(serve_cuda, build_dir):
    size = 160 * MIB
    server = serve_cuda("--gpu-memory", size, "--gpu-library-memory", "64MiB", memory=size)
    (planned,) = server.plan["devices"]
    assert sum(planned["parts"].values()) == planned["total"] == size
    assert server.status()["blocks"]["total"] * 16 == server.plan["kv_cache_tokens"] > 10_000
    answer(server)
    assert size - 64 * MIB <= server.counters()["peak_device_bytes"] <= size

    metrics = server.metrics()
    for part, part_size in planned["parts"].items():
        assert metrics("memory_planned_bytes", part=part, device="cuda:0") == part_size
    assert metrics("memory_planned_bytes", part="pinned") == server.plan["host"]["parts"]["pinned"]

    without_budget = [server.binary, "plan", server.model, "--json", *server.flags[2:]]
    plan = subprocess.check_output(without_budget, env=simulator_env(build_dir, memory=size))
    assert json.loads(plan)["devices"] == [planned]


def test_probe_tells_the_plan_of_a_display_and_of_shared_memory(build_dir, cuda_model_dir):
    def plan(kind):
        command = [build_dir / "bin" / "cistern", "plan", cuda_model_dir, "--json", "--device=cuda"]
        return json.loads(subprocess.check_output(command, env=simulator_env(build_dir, kind=kind)))

    server, desktop, integrated = map(plan, ("server", "desktop", "integrated"))
    assert server["devices"][0]["total"] - desktop["devices"][0]["total"] == 1536 * MIB
    assert "gpu" not in server["host"]["parts"]
    assert integrated["host"]["parts"]["gpu"] == integrated["devices"][0]["total"]


def test_cancelled_request_is_released_without_another_step(cuda_server):
    with Client(cuda_server.grpc_address, SMALL_WINDOW) as client:
        call = client.start(PROMPT, n=2, **BULKY)
        cuda_server.wait_for_status(lambda status: status["workers"][0]["sequences"] == 2)
        call.cancel()
    status = cuda_server.wait_until_idle()
    assert [worker["device"] for worker in status["workers"]] == ["cuda:0"]
    assert cuda_server.status()["steps"] == status["steps"]


def test_sleep_returns_the_pool_and_a_failed_wake_can_be_tried_again(serve_cuda):
    # The worker starts with two allocations: the weights, and all that Sleep returns.
    server = serve_cuda("--device", "auto", "--kv-cache-tokens", 8192, fail="cuMemCreate:3")
    wait_for(lambda: " info chose the GPU" in server.log(), "the choice of device")
    expected = answer(server)
    awake = server.counters()
    parts = server.plan["devices"][0]["parts"]

    freed = server.client.sleep()
    kept = ("weights", "context", "libraries")
    assert freed == sum(size for part, size in parts.items() if part not in kept)
    assert server.counters()["device_bytes"] == awake["device_bytes"] - freed
    print(f"device bytes fell from {awake['device_bytes']} by {freed}")

    with pytest.raises(grpc.RpcError, match="the GPU refused"):
        server.client.wake()
    assert server.status()["state"] == "asleep"
    assert server.counters()["device_bytes"] == awake["device_bytes"] - freed

    with server.counting() as counted:
        assert server.client.wake() == freed
        assert answer(server) == expected
    assert [counted[name] for name in ALLOCATIONS] == [1, 0]
    assert counted["graph_launches"] == 3
    for name in ("device_bytes", "peak_device_bytes"):
        assert server.counters()[name] == awake[name]

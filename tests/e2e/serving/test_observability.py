"""What operators see: the metrics and the log."""

import json
import math
import subprocess
from itertools import pairwise

import pytest

from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client, collect, error_of, pb
from tests.e2e.models import IM_END, random_tokens
from tests.e2e.server import BLOCK_SIZE, MIB, wait_for

PROMPT = random_tokens(40, seed=0)


def send_one_of_each(server):
    """Ends requests by length (two choices), a stop token, cancelling and refusal."""
    collect(server.client.start(PROMPT, request_id="first", n=2, max_tokens=10, **GREEDY))
    server.client.generate(PROMPT, request_id="second", min_tokens=2, logit_bias={IM_END: 100})
    server.wait_until_idle()
    with server.frozen():
        call = server.client.start([7, 8, 9], request_id="third")
        server.wait_for_requests(1)
        call.cancel()
        server.wait_for_requests(0)
    error_of(server.client.start(PROMPT, n=0))
    too_large = {"prompt": [[7]] * 16, "n": 128, "max_tokens": 250, "logprobs": 20}
    assert server.post("/v1/completions", too_large).status == 413
    server.wait_until_idle()


def buckets_of(metrics, name):
    """Each bucket's upper bound, and how many observations are in it and in no lower one."""
    totals = sorted(
        (float(labels["le"]), count)
        for found, labels, count in metrics.samples
        if found == f"cistern_{name}_bucket"
    )
    return [(bound, count - below) for (_, below), (bound, count) in pairwise([(0, 0), *totals])]


def bounds_of(metrics, name):
    return [bound for bound, _ in buckets_of(metrics, name)]


def assert_buckets_fit_the_sum(metrics, name):
    least = most = 0
    for (lower, _), (upper, count) in pairwise([(0, 0), *buckets_of(metrics, name)]):
        assert count >= 0, name
        if count:
            least, most = least + count * lower, most + count * upper
    assert least < metrics(f"{name}_sum") <= most < math.inf, name


def test_counters_and_histograms_add_up(serve):
    server = serve()
    send_one_of_each(server)
    metrics = server.metrics()
    assert metrics("prompt_tokens_total") == 40 + 40 + 3
    assert metrics("generation_tokens_total") == 2 * 10 + 3
    # A prompt's second choice looks the prompt up as well.
    assert metrics("prefix_cache_queries_total") == 3 * 40 + 3
    assert metrics("prefix_cache_hits_total") == 2 * 32
    # Not the token sent ahead of the second's ending, nor the results of the cancelled third.
    assert metrics("computed_tokens_total") == (40 + 9) + (8 + 9) + (8 + 2)
    assert metrics("steps_total") == server.status()["steps"]
    assert metrics("num_preemptions_total") == metrics("worker_restarts_total") == 0

    assert metrics("request_success_total") == 2
    assert metrics("request_success_total", finished_reason="stop") == 1
    assert metrics("request_success_total", finished_reason="length") == 1
    assert metrics("request_failure_total", reason="cancelled") == 1
    assert metrics("requests_rejected_total") == 2
    assert metrics("requests_rejected_total", reason="invalid") == 1
    assert metrics("requests_rejected_total", reason="too_large") == 1

    counts = {
        "request_queue_time_seconds": 3,
        "time_to_first_token_seconds": 3,
        "inter_token_latency_seconds": 2 * 9 + 2,
        "e2e_request_latency_seconds": 2,
        "release_latency_seconds": 4,
    }
    for name, count in counts.items():
        assert metrics(f"{name}_count") == metrics(f"{name}_bucket", le="+Inf") == count, name
        assert_buckets_fit_the_sum(metrics, name)
    assert bounds_of(metrics, "inter_token_latency_seconds")[:4] == [0.001, 0.0025, 0.005, 0.01]
    assert bounds_of(metrics, "time_to_first_token_seconds")[0] == 0.001


def test_gauges_follow_the_queue_and_are_scraped_while_a_step_is_stuck(serve):
    server = serve("--max-num-seqs", 1)
    with server.frozen():
        calls = [server.client.start(PROMPT, max_tokens=1) for _ in range(3)]
        server.wait_for_requests(3)
        metrics = server.metrics()
    assert (metrics("num_requests_running"), metrics("num_requests_waiting")) == (1, 2)
    total = server.plan["kv_cache_tokens"] // BLOCK_SIZE
    assert (metrics("kv_blocks", state="in_use"), metrics("kv_blocks")) == (3, total)
    assert metrics("kv_cache_usage_perc") == 3 / total

    for call in calls:
        collect(call)
    blocks = server.wait_until_idle()["blocks"]
    metrics = server.metrics()
    assert metrics("kv_cache_usage_perc") == 0
    for state in ("free", "cached", "in_use", "releasing"):
        assert metrics("kv_blocks", state=state) == blocks[state]


def test_worker_gauge_follows_the_worker(serve):
    server = serve("--stall-timeout", 3600)
    with Client(server.grpc_address, SMALL_WINDOW) as slow_client:
        call = slow_client.start(PROMPT, n=2, **BULKY)
        wait_for(lambda: server.metrics()("worker_sequences", rank="0") == 2, "two sequences")
        call.cancel()
        wait_for(lambda: server.metrics()("worker_sequences", rank="0") == 0, "no sequence")


def test_memory_gauges_agree_with_the_plan_and_the_kernel(serve):
    server = serve()
    server.status()
    metrics, plan = server.metrics(), server.plan
    for part, size in plan["host"]["parts"].items():
        assert metrics("memory_planned_bytes", part=part) == size
    for process, size in zip(("scheduler", "worker0"), server.memory_by_process("VmRSS")):
        assert metrics("memory_resident_bytes", process=process) == pytest.approx(size, abs=2 * MIB)
    num_blocks = plan["kv_cache_tokens"] // BLOCK_SIZE
    assert metrics("cache_config_info", block_size="16", num_gpu_blocks=str(num_blocks)) == 1


def test_promtool_accepts_a_scrape(serve):
    server = serve("--served-model-name", 'a "quoted" \\ name')
    send_one_of_each(server)
    reply = server.get("/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    subprocess.run(["promtool", "check", "metrics"], input=reply.body, check=True)


def test_prefix_renames_every_metric(serve):
    usual, renamed = serve().metrics(), serve("--metrics-prefix", "vllm:").metrics("vllm:")
    assert renamed("num_requests_running") == 0
    assert {name for name, _, _ in renamed.samples} == {
        "vllm:" + name.removeprefix("cistern_") for name, _, _ in usual.samples
    }


def test_log_has_one_line_a_request_and_none_of_its_text(serve):
    server = serve()
    at_start = wait_for(server.log, "the start-up line")
    chat = pb.Chat(messages=[{"role": "user", "content": "secret"}])
    fields = {"max_tokens": 8, "logit_bias": {ord("Z"): 100}, "cache_salt": "secret"}
    assert server.client.generate("secret", stop=["secret"], **fields).text == "Z" * 8
    server.client.generate(chat, request_id="two\nlines", **fields)
    server.post("/v1/completions", {"prompt": "secret", **fields})
    server.post("/v1/completions", {"prompt": "secret", "temperature": "secret"})
    for path in ("/health", "/ready", "/metrics", "/status"):
        server.get(path)
    server.stop()

    log = server.log().removeprefix(at_start)
    assert len([line for line in log.splitlines() if "drain" not in line]) == 4, log
    assert "secret" not in log and "ZZ" not in log


def test_json_log_says_how_each_request_ended(serve):
    # The small pool causes a warning.
    server = serve("--log-format", "json", "--kv-cache-tokens", 256)
    send_one_of_each(server)
    odd_id = 'a "quoted"\\\n\x01 é'
    server.client.generate("a", request_id=odd_id, max_tokens=1, ignore_eos=True)
    server.stop()

    lines = [json.loads(line) for line in server.log().splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    names = ("request_id", "outcome", "prompt_tokens", "cached_tokens", "completion_tokens")
    assert [tuple(line[name] for name in names) for line in lines if "outcome" in line] == [
        ("first", "length", 40, 0, 20),
        ("second", "stop", 40, 32, 3),
        ("third", "cancelled", 3, 0, 0),
        (odd_id, "length", 1, 0, 1),
    ]

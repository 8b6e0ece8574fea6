"""Memory as the kernel counts it: under the plan, flat, and given back by Sleep."""

import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import grpc
import pytest

from tests.e2e.client import (
    BULKY,
    GREEDY,
    SMALL_WINDOW,
    Client,
    collect,
    error_of,
    generate_request,
)
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reference import Reference
from tests.e2e.reports import LOGPROB_TOLERANCE, REPORTS, WIDE_VOCABULARY
from tests.e2e.server import GIB, MIB, proc_number, wait_for

pytestmark = pytest.mark.long


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report.name)
def test_report_at_a_tenth_stays_flat_and_under_the_plan(
    build_dir, tmp_path, report, record_property
):
    measured = report.measure(build_dir, tmp_path, scale=0.1)
    record_property("measured", asdict(measured))
    assert report.holds(measured), measured
    assert abs(measured.drift_bytes) < 4 * MIB, "a leak shows less in a tenth of the load"


def test_costliest_sampling_in_every_slot_stays_under_the_plan(serve, record_property):
    num_seqs, model = 64, replace(WIDE_VOCABULARY, hidden_size=32, vocab_size=150_000)
    server = serve("--max-num-seqs", num_seqs, "--threads", 2, "--dtype", "float32", model=model)
    fields = {
        "max_tokens": 4,
        "ignore_eos": True,
        "seed": 0,
        "top_p": 0.99,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
        "logit_bias": dict.fromkeys(range(512), 1),
        "logprobs": 20,
        "prompt_logprobs": {"top": 20},
    }
    prompts = [random_tokens(8, seed, model.vocab_size) for seed in range(num_seqs)]
    results = server.run_together((prompt, fields) for prompt in prompts)
    assert server.status()["steps"] < 2 * 4, "the requests did not share their steps"
    record_property("peaks", server.memory_by_process("VmHWM"))
    record_property("plan", server.plan["host"]["total"])
    server.assert_within_plan()

    reference = Reference(server.model)
    for prompt, (choice,) in zip(prompts, results):
        reported = choice.prompt_logprobs + choice.logprobs
        assert [len(position.top) for position in reported] == [20] * 11
        assert reference.error(prompt + choice.tokens, reported) < LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [(("--grammar-memory", 0), 22_000), ((), 17_000)],
    ids=["plain", "grammars"],
)
def test_1gib_gives_the_real_model_its_tokens_and_1000_open_streams(
    serve, real_model_dir, record_property, flags, tokens
):
    server = serve("--memory", "1GiB", "--threads", 2, *flags, model=real_model_dir)
    assert server.plan["host"]["total"] <= GIB
    assert server.plan["kv_cache_tokens"] >= tokens
    with server.frozen():
        # With no max_tokens, each is charged for a whole context. The bias ends it at two tokens.
        fields = {"min_tokens": 1, "stop_token_ids": [0], "logit_bias": {0: 100}, "temperature": 0}
        calls = [server.client.start([1000 + index], **fields) for index in range(1000)]
        server.wait_for_requests(1000)
    assert all(len(choice.tokens) == 2 for (choice,) in map(collect, calls))
    record_property("peaks", server.memory_by_process("VmHWM"))
    record_property("plan", server.plan)
    server.assert_within_plan()


def test_memory_freed_between_live_requests_does_not_add_to_larger_ones(serve):
    """Cancelled prompts leave holes in the heap, too small for the prompts that follow."""
    flags = (
        "--kv-cache-tokens",
        65536,
        "--request-memory",
        "48MiB",
        "--max-request-bytes",
        "256KiB",
    )
    server = serve(*flags, model=TinyModel(context=65536))
    parts = server.plan["host"]["parts"]
    before = server.memory_by_process("VmRSS")[0]
    medium, short, long = (
        generate_request([5] * length, max_tokens=1) for length in (30_000, 2000, 65_000)
    )
    start = server.client.inference.Generate
    with server.frozen():
        calls = [start(request) for request in [medium, short] * 300]
        server.wait_for_requests(600)
        for call in calls[::2]:
            call.cancel()
        server.wait_for_requests(300)
        calls += [start(long) for _ in range(155)]
        server.wait_for_requests(455)
        rest = [start(long) for _ in range(30)]
        assert error_of(rest[-1]).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        growth = server.memory_by_process("VmHWM")[0] - before
        for call in calls + rest:
            call.cancel()
        server.wait_for_requests(0)
    # Beside the requests, their 600 calls take about 12 MiB.
    assert growth < parts["request_memory"] + parts["fragmentation"] + 16 * MIB
    server.wait_until_idle()


def test_abandoned_admin_calls_do_not_pile_up_behind_a_stalled_worker(serve):
    server = serve()
    before = server.peak_rss_bytes()
    with server.frozen():
        for _ in range(10_000):
            with socket.create_connection(server.http_address) as client:
                client.sendall(b"GET /status HTTP/1.1\r\nHost: cistern\r\n\r\n")
    wait_for(lambda: server.get("/status").status == 200, "the status")
    assert server.peak_rss_bytes() - before < 16 * MIB
    server.wait_until_clean()


def test_sleep_returns_the_pool_and_wake_reads_no_weight(serve, real_model_dir, record_property):
    server = serve("--kv-cache-tokens", 8192, model=real_model_dir)
    pool_bytes = server.plan["host"]["parts"]["kv_cache"]
    (worker,) = server.workers()

    def answer():
        return server.client.generate("It rained all night. " * 4, max_tokens=4, **GREEDY)

    def worker_rss():
        return server.memory_by_process("VmRSS")[1]

    before = answer()
    read_bytes = proc_number(worker.pid, "io", "rchar")
    assert read_bytes >= (real_model_dir / "model.safetensors").stat().st_size - MIB
    for _ in range(2):
        awake = worker_rss()
        freed = server.client.sleep()
        record_property("share_of_pool_returned", (awake - worker_rss()) / pool_bytes)
        assert awake - worker_rss() >= 0.95 * pool_bytes
        assert freed >= pool_bytes

        assert server.client.wake() == freed
        assert worker_rss() >= awake - 0.05 * pool_bytes, "the pool was not taken back"
        after = answer()
        assert (after, after.usage.cached_tokens) == (before, 0)
    assert proc_number(worker.pid, "io", "rchar") - read_bytes < 64 * 1024
    assert server.workers() == [worker]
    server.assert_within_plan()


def test_sleep_waits_for_accepted_requests_and_refuses_new_ones(serve):
    server = serve("--stall-timeout", 3600)
    expected = server.client.generate("early", **BULKY)

    def refused():
        try:
            server.client.generate("late", max_tokens=1)
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.UNAVAILABLE

    with ThreadPoolExecutor(1) as thread, Client(server.grpc_address, SMALL_WINDOW) as slow_client:
        call = slow_client.start("early", **BULKY)
        first = next(call)
        sleeping = thread.submit(server.client.sleep)
        wait_for(refused, "a refusal")
        assert not sleeping.done()
        assert collect([first, *call]) == [expected]
        assert sleeping.result() > 0

    assert server.status()["state"] == "asleep"
    assert (server.get("/health").status, server.get("/ready").status) == (200, 503)
    assert error_of(server.client.start("late")).code() == grpc.StatusCode.UNAVAILABLE
    assert server.client.sleep() == 0
    assert server.client.wake() > 0
    assert server.client.wake() == 0
    assert server.get("/ready").status == 200
    server.wait_until_clean()


def test_wake_without_memory_fails_and_stays_asleep(serve):
    server = serve("--kv-cache-tokens", 262_144)
    expected = server.client.generate("before", max_tokens=8, **GREEDY)
    (worker,) = server.workers()
    server.client.sleep()

    limits = worker.rlimit(resource.RLIMIT_DATA)
    data_bytes = proc_number(worker.pid, "status", "VmData") * 1024
    worker.rlimit(resource.RLIMIT_DATA, (data_bytes + 16 * MIB, limits[1]))
    with pytest.raises(grpc.RpcError) as failure:
        server.client.wake()
    assert "memory" in failure.value.details()
    assert server.status()["state"] == "asleep"

    worker.rlimit(resource.RLIMIT_DATA, limits)
    assert server.client.wake() > 0
    assert server.client.generate("before", max_tokens=8, **GREEDY) == expected

"""What the command line says when it lacks a file, a GPU or a flag."""

import json
import os
import re
import socket
from functools import partial

import pytest

from tests.e2e.commands import run_cistern
from tests.e2e.models import shape, write_json

# 70.6 billion parameters, so 131.4 GiB.
LLAMA_70B = shape("llama", 128256, 8192, 28672, 80, 64, 8, max_position_embeddings=8192)


@pytest.fixture
def cistern(build_dir):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return partial(run_cistern, build_dir, env=env)


@pytest.fixture
def large_model(tmp_path):
    write_json(tmp_path / "config.json", LLAMA_70B)
    return tmp_path


@pytest.mark.parametrize("name", ["", "config.json"])
def test_plan_works_from_the_config_alone_and_says_what_it_assumed(cistern, large_model, name):
    flags = ["--json", "--device", "cuda", "--gpu-memory", "200GiB"]
    result = cistern("plan", large_model / name, *flags)
    plan = json.loads(result.stdout)
    assert plan["devices"][0]["parts"]["weights"] == pytest.approx(2 * 70.55e9, rel=0.001)
    weights, tokenizer, gpu = plan["assumptions"]
    assert "weights are bf16" in weights and "128256 tokens" in tokenizer and "a GPU" in gpu
    for text in plan["assumptions"] + plan["notices"]:
        assert result.stderr.count(text) == 1


def test_the_assumed_tokenizer_is_no_smaller_than_a_real_one(cistern, real_model_dir, tmp_path):
    (tmp_path / "config.json").write_bytes((real_model_dir / "config.json").read_bytes())
    real, assumed = (
        json.loads(cistern("plan", folder, "--json", "--device", "cpu").stdout)
        for folder in (real_model_dir, tmp_path)
    )
    assert real["assumptions"] == []
    assert real["host"]["parts"]["weights"] == assumed["host"]["parts"]["weights"]
    assert real["host"]["parts"]["tokenizer"] <= assumed["host"]["parts"]["tokenizer"]


def test_plan_for_a_missing_gpu_asks_for_its_size(cistern, tiny_model_dir):
    (line,) = cistern("plan", tiny_model_dir, "--device", "cuda", status=1).stderr.splitlines()
    assert line.startswith("cistern: --device cuda: ") and "--gpu-memory 80GiB" in line


@pytest.mark.parametrize(("size", "num_ranks"), [("80GiB", 2), ("40GiB", 4)])
def test_a_model_too_large_for_a_gpu_is_told_its_ranks(cistern, large_model, size, num_ranks):
    plan = ["plan", large_model, "--gpu-memory", size, "--tensor-parallel-size"]
    for too_few in {1, num_ranks - 1}:
        message = cistern(*plan, too_few, status=1).stderr
        assert message.endswith(f"{num_ranks} ranks: --tensor-parallel-size {num_ranks}\n")
    cistern(*plan, num_ranks)


def test_a_model_too_large_for_a_host_is_told_its_ranks(cistern, large_model):
    message = cistern("plan", large_model, "--device", "cpu", "--memory", "32GiB", status=1).stderr
    num_ranks = int(re.search(r"at least (\d+) ranks: give --workers", message)[1])
    workers = ",".join(f"unix:rank{rank}" for rank in range(num_ranks))
    flags = ["--json", "--workers", workers, "--kv-cache-tokens", 256]
    plan = json.loads(cistern("plan", large_model, *flags).stdout)
    assert max(host["total"] for host in plan["remote_hosts"]) <= 32 << 30
    assert num_ranks in (5, 6)  # Four cannot hold the weights, and five get unequal heads.


def test_ranks_are_not_advised_when_the_host_is_what_is_short(cistern, large_model):
    flags = ["--gpu-memory", "200GiB", "--memory", "600MiB"]
    message = cistern("plan", large_model, *flags, status=1).stderr
    assert "--memory of 600.0 MiB is too small" in message and "ranks" not in message


def test_ranks_are_not_advised_for_hosts_too_small_for_the_scheduler(cistern, real_model_dir):
    message = cistern("plan", real_model_dir, "--device", "cpu", "--memory", "100MiB", status=1)
    assert "is too small" in message.stderr and "ranks" not in message.stderr


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("serve --port 8000", "use --http-port"),
        ("serve --model a/b", "name the model with no flag"),
        ("serve a/b -tp 2", "use --tensor-parallel-size"),
        ("serve a/b --ssl-certfile c.pem", "use --tls-cert"),
        ("serve a/b --max_model_len 8", "is spelt --max-model-len"),
        ("serve a/b --trust-remote-code", "leave it out"),
        ("plan --gpu-memory-utilization=0.9", "use --gpu-memory, which takes a size"),
        ("plan --port 8000", "--port is not a flag of this command"),
        ("batch --no-enable-prefix-caching", "use --no-prefix-cache"),
        ("serve a/b --api-key hunter2", "use --api-key-file"),
        ("serve a/b --hf-token=hunter2", "set HF_TOKEN"),
        ("status --api-key hunter2", "use --api-key-file"),
        ("serve a/b --password hunter2", "--password is not a flag"),
    ],
)
def test_an_unknown_flag_gets_its_remedy_and_its_value_is_not_repeated(cistern, words, remedy):
    message = cistern(*words.split(), status=2).stderr
    assert remedy in message and "hunter2" not in message


def test_bench_does_not_show_the_password_in_its_url(cistern):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        message = cistern("bench", "--base-url", f"http://me:hunter2@{address}", status=1).stderr
    assert f"http://{address}" in message and "hunter2" not in message

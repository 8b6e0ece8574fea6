"""How the server refuses to start, and how its processes end."""

import json
import os
import re
import signal
import socket

import pytest

from tests.e2e.commands import run_cistern
from tests.e2e.models import TinyModel, write_json
from tests.e2e.server import wait_for


@pytest.fixture
def model(tmp_path):
    return TinyModel().write(tmp_path / "m")


def last_line(text):
    return text.splitlines()[-1]


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(refusal, model, name):
    (model / name).unlink()
    assert name in last_line(refusal(model))


@pytest.mark.parametrize(
    ("name", "kept_bytes"),
    [
        ("config.json", -1),
        ("generation_config.json", -1),
        ("tokenizer.json", -1),
        ("tokenizer_config.json", -1),
        ("model.safetensors", 0),
        ("model.safetensors", 100),
        ("model.safetensors", -1),
    ],
)
def test_cut_file_is_named(refusal, model, name, kept_bytes):
    (model / name).write_bytes((model / name).read_bytes()[:kept_bytes])
    assert name in last_line(refusal(model))


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut"])
def test_bad_shard_is_named(refusal, model, cut):
    shards = dict.fromkeys(TinyModel().weights(), "first.safetensors")
    shards["lm_head.weight"] = "second.safetensors"
    write_json(model / "model.safetensors.index.json", {"weight_map": shards})
    first = (model / "model.safetensors").rename(model / "first.safetensors")
    if cut:
        (model / "second.safetensors").write_bytes(first.read_bytes()[:-1])
    assert "second.safetensors" in last_line(refusal(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"hidden_act": "sine"}, "sine"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"intermediate_size": 96}, "mlp."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_or_wrong_config_is_named(refusal, model, changes, cause):
    edit_json(model / "config.json", **changes)
    assert cause in last_line(refusal(model))


@pytest.mark.parametrize("stage", ["normalizer", "pre_tokenizer", "post_processor", "decoder"])
def test_unknown_tokenizer_step_is_named(refusal, model, stage):
    edit_json(model / "tokenizer.json", **{stage: {"type": "Mangler"}})
    assert "Mangler" in last_line(refusal(model))


def test_unsupported_template_syntax_is_named(refusal, model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% if false %}{% extends 'base' %}{% endif %}")
    assert "extends" in last_line(refusal(model, "--chat-template", template))
    edit_json(model / "tokenizer_config.json", chat_template=template.read_text())
    assert "extends" in last_line(refusal(model))


def test_file_that_is_no_chat_template_is_refused(refusal, model):
    assert "no chat_template" in refusal(model, "--chat-template", model / "config.json")
    (model / "chat_template.jinja").write_text("")
    assert "chat_template.jinja is not a chat template" in refusal(model)


def test_template_is_taken_out_of_a_json_file(serve, model, tmp_path):
    write_json(tmp_path / "other.json", {"chat_template": "[{{ messages[0].content }}]"})
    server = serve("--chat-template", tmp_path / "other.json", model=model)
    reply = server.post("/tokenize", {"messages": [{"role": "user", "content": "a"}]})
    assert reply.json()["tokens"] == list(b"[a]")


def test_utf16_settings_are_named_as_such(refusal, model):
    path = model / "generation_config.json"
    path.write_text(path.read_text(), encoding="utf-16")
    assert "generation_config.json: is saved as UTF-16" in refusal(model)


def test_generation_settings_that_are_not_applied_get_a_warning(serve):
    settings = {"suppress_tokens": [48], "num_beams": 1, "bad_words_ids": None}
    server = serve(model=TinyModel(generation_config=settings))
    wait_for(lambda: "backend" in server.log(), "the log")
    assert re.findall(r"sets (\w+), which is not applied", server.log()) == ["suppress_tokens"]


def test_nothing_is_left_on_disk_while_serving(serve, tmp_path):
    server = serve(env={"TMPDIR": str(tmp_path)})
    assert list(tmp_path.iterdir()) == []
    server.wait_until_clean()


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_port_in_use_is_named(refusal, model, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        assert str(port) in last_line(refusal(model, "--kv-cache-tokens", 256, flag, port))


@pytest.mark.parametrize(
    "flags",
    [
        ("--no-such-flag",),
        ("--memory", "plenty"),
        ("--kv-cache-dtype", "f8"),
        ("--dtype", "int8"),
        ("--max-num-seqs", 0),
        ("--threads", -1),
        ("--http-port", 70_000),
        ("--log-format", "xml"),
        ("--drain-timeout", -1),
        ("--api-key-file", ""),
        ("--tls-cert", "without-its-key.pem"),
        ("--tls-client-ca", "without-tls.pem"),
        ("--gpu-memory", "1GiB", "--device", "cpu"),
    ],
    ids=lambda flags: flags[0],
)
def test_wrong_usage_exits_with_2_and_names_the_flag(refusal, model, flags):
    assert flags[0] in refusal(model, *flags, status=2)


def test_variables_that_kubernetes_sets_for_a_service_named_cistern_are_ignored(serve):
    names = ["PORT", "PORT_8000_TCP", "HTTP_PORT", "GRPC_PORT", "WORKER_PORT", "API_KEY_PORT"]
    env = {f"CISTERN_{name}": "tcp://127.0.0.1:1" for name in names}
    server = serve(env=env | {"CISTERN_SERVICE_HOST": "127.0.0.2", "CISTERN_SERVICE_PORT": "1"})
    assert server.http_address[0] == "127.0.0.1" and server.get("/ready").status == 200
    server.wait_until_clean()


def without_gpus():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def test_auto_takes_the_cpu_when_there_is_no_gpu_and_says_why(serve):
    server = serve("--device", "auto", env=without_gpus())
    wait_for(lambda: re.search(r" info chose the CPU, as \w", server.log()), "the reason")
    assert [worker["device"] for worker in server.status()["workers"]] == ["cpu"]
    assert len(server.workers()) == 1, "the probe was left behind"


def test_missing_gpu_is_refused_in_one_line_before_the_model_is_looked_for(refusal, tmp_path):
    (line,) = refusal(tmp_path / "absent", "--device", "cuda", env=without_gpus()).splitlines()
    assert line.startswith("cistern: --device cuda: ")


def test_plan_for_a_gpu_needs_none(build_dir, tmp_path):
    model = TinyModel(hidden_size=256).write(tmp_path)
    flags = ["--json", "--device", "cuda", "--gpu-memory", "3GiB"]
    result = run_cistern(build_dir, "plan", model, *flags, env=without_gpus())
    plan = json.loads(result.stdout)
    (device,) = plan["devices"]
    assert sum(device["parts"].values()) == device["total"] == 3 << 30
    assert device["parts"]["kv_cache"] == plan["kv_cache_tokens"] * 2 * 2 * 64 * 2 * 2
    assert sum(plan["host"]["parts"].values()) == plan["host"]["total"]
    assert "assumed a GPU" in result.stderr


def test_budget_that_is_too_small_is_refused_with_one_that_works(refusal, serve, model):
    message = last_line(refusal(model, "--memory", "8MiB", "--threads", 1))
    smallest = re.search(r"--memory (\d\S*B)", message)
    assert smallest, message
    server = serve("--memory", smallest[1], model=model)
    server.wait_until_clean()
    server.assert_within_plan()


def test_context_is_lowered_to_the_pool_with_a_notice(serve, refusal, model):
    server = serve("--kv-cache-tokens", 256, model=model)
    assert server.plan["max_model_len"] == 256
    wait_for(lambda: "lowered" in server.output() + server.log(), "the notice")
    assert "--max-model-len" in refusal(model, "--kv-cache-tokens", 256, "--max-model-len", 512)


def test_pool_is_the_one_that_was_planned(serve):
    server = serve("--memory", "512MiB")
    plan = server.plan
    assert sum(plan["host"]["parts"].values()) == plan["host"]["total"] <= 512 << 20
    assert server.status()["blocks"]["total"] * plan["block_size"] == plan["kv_cache_tokens"]
    resident = plan["host"]["parts"]["weights"] + plan["host"]["parts"]["kv_cache"]
    assert server.memory_by_process("VmRSS")[1] >= resident, "the pool was not touched"


@pytest.mark.parametrize("frozen", [False, True], ids=["running", "frozen"])
def test_workers_die_with_a_killed_scheduler(serve, frozen):
    server = serve()
    (worker,) = server.workers()
    if frozen:
        worker.suspend()
    server.expected_exit = -signal.SIGKILL
    server.process.kill()
    server.stop()

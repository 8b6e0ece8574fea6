"""What `serve`, `batch` and `plan` download from the hub, and what they refuse first."""

import json
import socket

import pytest

from tests.e2e.models import TinyModel
from tests.e2e.server import Server
from tests.scheduler.hub.driver import COMMANDS, INDEX, NAME, contents, index_of
from tests.scheduler.hub.mock_hub import MODEL

ADAPTER = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"A"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return contents(TinyModel(dtype="bfloat16").write(tmp_path_factory.mktemp("tiny")))


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize("command", ["serve", "batch"])
@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, [], "mamba"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        ({}, ["--memory", "8MiB"], "The smallest budget that works"),
        ({"quantization_config": {"quant_method": "awq"}}, ["--memory", "8MiB"], "smallest budget"),
        ({}, ["--max-model-len", "1000000"], "over the model's context"),
        ({}, ["--tensor-parallel-size", "64"], "too few for 64 ranks"),
        ({}, ["--chat-template", "{% for messages %}"], "template"),
    ],
    ids=["family", "quantised", "budget", "quantised-budget", "context", "ranks", "template"],
)
def test_a_refusal_comes_before_the_weights(run, hub, files, command, changes, flags, cause):
    hub.publish(with_config(files, **changes))
    assert cause in run(command, *flags, status=1).stderr.splitlines()[-1]
    assert hub.ranges_sent() == []


@pytest.mark.parametrize("name", ["quantize_config.json", "quant_config.json"])
def test_quantisation_settings_in_their_own_file_come_before_the_weights(run, hub, files, name):
    hub.publish(files | {name: b'{"bits": 3}'})
    assert f"{name}: bits: 3-bit weights" in run("serve", status=1).stderr.splitlines()[-1]
    assert hub.ranges_sent() == []


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_taken_port_is_refused_before_the_weights(run, hub, files, monkeypatch, flag):
    hub.publish(files)
    other = "--grpc-port" if flag == "--http-port" else "--http-port"
    monkeypatch.setitem(COMMANDS, "serve", [other, "0"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"{port}: Address already in use" in run("serve", flag, port, status=1).stderr
    assert hub.ranges_sent() == []


def test_a_config_that_overstates_the_type_does_not_refuse_a_model_that_fits(run, hub, tmp_path):
    folder = TinyModel(hidden_size=512, dtype="bfloat16").write(tmp_path / "wide")
    hub.publish(with_config(contents(folder), dtype="float32", torch_dtype="float32"))
    refusal = run("batch", "--memory", "8MiB", model=str(folder), status=1).stderr
    run("batch", "--memory", refusal.rpartition("--memory ")[2].split()[0])


def test_plan_still_works_after_a_refusal_left_an_index_without_its_shards(run, hub, files):
    shards = {INDEX: index_of("a.safetensors"), "a.safetensors": files[NAME]}
    hub.publish({name: data for name, data in files.items() if name != NAME} | shards)
    run("serve", "--memory", "8MiB", status=1)
    (assumption,) = json.loads(run("plan").stdout)["assumptions"]
    assert "the weights are bf16" in assumption
    assert hub.ranges_sent() == []


def test_plan_needs_only_the_hubs_config(run, hub, files):
    hub.publish({"config.json": files["config.json"]})
    assert "tokenizer" in json.loads(run("plan").stdout)["assumptions"][1]


@pytest.mark.parametrize("lists_files", [False, True])
@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_on_the_hub_is_named(run, hub, files, lists_files, has_base):
    hub.lists_files = lists_files
    hub.publish(ADAPTER | (files if has_base else {}))
    assert "merge_and_unload" in run("batch", status=1).stderr
    assert hub.ranges_sent() == []


def test_workers_get_none_of_the_schedulers_secrets(build_dir, client, hub, files):
    hub.publish(files)
    names = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "CISTERN_API_KEY"]
    secrets = dict.fromkeys(names, "hunter2") | {
        "HF_ENDPOINT": hub.url.replace("//", "//me:hunter2@"),
        "https_proxy": hub.url.replace("//", "//me:hunter2@"),
    }
    env = client.env | secrets | {"NCCL_DEBUG": "WARN"}
    with Server(build_dir, MODEL, "--threads", 1, "--kv-cache-tokens", 256, env=env) as server:
        (worker,) = server.workers()
        assert worker.environ()["NCCL_DEBUG"] == "WARN"
        assert "hunter2" not in str(worker.environ()) + server.log() + server.output()

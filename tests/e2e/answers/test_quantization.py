"""--quantization, on tiny models."""

import json
import re
from dataclasses import replace

import grpc
import numpy as np
import pytest

from tests.e2e.answers.same_bits import PROMPT, SCORED, assert_same_bits_in_every_way
from tests.e2e.client import GREEDY, error_of, pb
from tests.e2e.commands import run_cistern
from tests.e2e.gguf_models import tiny_gguf
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.server import MIB, Server, wait_for

# Rows of a whole span and a short one. Two ranks get whole runs of every row.
MODEL = TinyModel(family="qwen2", layers=3, hidden_size=320, intermediate_size=576, heads=10)
INT4 = ("--quantization", "int4")
SMALL_POOL = ("--kv-cache-tokens", 512, "--max-num-batched-tokens", 48)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain_server(build_dir, model_dir):
    with Server(build_dir, model_dir, "--dtype", "float32", "--threads", 1, *SMALL_POOL) as server:
        yield server


@pytest.fixture(scope="module", params=[1, 2], ids=["1-rank", "2-ranks"])
def int4_server(request, build_dir, model_dir):
    flags = (*INT4, "--tensor-parallel-size", request.param, "--threads", 1, *SMALL_POOL)
    with Server(build_dir, model_dir, *flags) as server:
        yield server


def scores(server):
    choice = server.client.generate(PROMPT, max_tokens=1, prompt_logprobs={"top": 0})
    return np.array([position.logprob for position in choice.prompt_logprobs])


def distance(server, other):
    """The root mean square of the logprobs' differences. For unrelated models it is 2.8."""
    return np.sqrt(np.mean((scores(server) - scores(other)) ** 2))


def answer(server):
    return server.client.generate(PROMPT, max_tokens=8, **GREEDY)


def plan(build_dir, model, *flags, status=0):
    return run_cistern(build_dir, "plan", model, "--device", "cpu", *flags, status=status)


@pytest.mark.parametrize(
    ("quantization", "most", "bytes_share"), [("int8", 0.08, 0.54), ("fp8", 0.25, 0.53)]
)
def test_8_bits_stay_close_in_half_the_bytes(
    serve, model_dir, plain_server, quantization, most, bytes_share
):
    server = serve("--quantization", quantization, model=model_dir)
    assert most / 10 < distance(server, plain_server) < most
    weights, plain = (each.plan["host"]["parts"]["weights"] for each in (server, plain_server))
    assert weights < bytes_share * plain
    assert f"quantised to {quantization}" in server.output()


def test_int4_stays_close(int4_server, plain_server):
    assert 0.07 < distance(int4_server, plain_server) < 0.7
    assert "unquantised" not in int4_server.log()


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.2), ("int4", 1.0)])
def test_deep_model_keeps_its_last_layers_wider(build_dir, serve, tmp_path, quantization, most):
    def layer_bytes(layers):
        def weights(count):
            model = TinyModel(layers=count, hidden_size=1024, intermediate_size=4096)
            model.write_without_weights(tmp_path)
            shown = plan(build_dir, tmp_path, "--quantization", quantization, "--json")
            return json.loads(shown.stdout)["host"]["parts"]["weights"]

        return weights(layers) - weights(layers - 1)

    assert layer_bytes(12) > 1.1 * layer_bytes(11)
    model = TinyModel(layers=12)
    assert distance(serve("--quantization", quantization, model=model), serve(model=model)) < most


@pytest.mark.parametrize("ranks", [1, 2])
def test_int4_keeps_tiny_weights_that_meet_huge_activations(serve, tmp_path, ranks):
    """All of the MLP's output comes through columns of `down` that 5 bits would round to zero."""
    model = TinyModel(layers=1, hidden_size=128, intermediate_size=512)
    weights = model.weights()
    up, down = (weights[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("up", "down"))
    weights["model.layers.0.self_attn.o_proj.weight"][:] = 0
    is_tiny = np.random.default_rng(0).random(len(up)) < 1 / 16
    up *= np.where(is_tiny, 32, 0)[:, None]
    down[:, is_tiny] /= 32
    folder = model.write(tmp_path / "whole", weights)
    down[:] = 0
    plain, without_mlp = serve(model=folder), serve(model=model.write(tmp_path / "cut", weights))
    server = serve(*INT4, "--tensor-parallel-size", ranks, model=folder)
    assert distance(server, plain) < 0.4 * distance(without_mlp, plain)


def test_fp8_is_pytorchs_rounding_of_each_row(serve, tmp_path):
    import torch

    model = replace(MODEL, dtype="float32", layers=1, tied=True)
    weights = model.weights()
    # These are exact in int8, which the table over the vocabulary gets.
    table = weights["model.embed_tokens.weight"]
    table[:] = np.clip(np.round(table * 300), -127, 127) * (127 / 2**15)
    table[:, ::32] = -128 * 127 / 2**15
    rounded = dict(weights)
    for name, matrix in weights.items():
        if name.endswith("proj.weight"):
            scale = np.abs(matrix).max(axis=1, keepdims=True) / np.float32(448)
            codes = torch.from_numpy(matrix / scale).to(torch.float8_e4m3fn)
            rounded[name] = codes.float().numpy() * scale
    exact = ("--kv-cache-dtype", "f32")
    server = serve(*exact, "--quantization", "fp8", model=model.write(tmp_path / "a", weights))
    assert distance(server, serve(*exact, model=model.write(tmp_path / "b", rounded))) < 1e-4


def test_same_bits_in_any_batch_and_from_the_cache(int4_server):
    fields = {"max_tokens": 60, "ignore_eos": True}
    others = [(random_tokens(100 + 7 * seed, seed), fields) for seed in range(1, 5)]
    assert_same_bits_in_every_way(int4_server, PROMPT, {**SCORED, "max_tokens": 40}, others)


def test_same_bits_after_sleep_and_from_a_new_worker(int4_server):
    expected = answer(int4_server)
    assert int4_server.post("/sleep").status == 200
    assert int4_server.post("/wake_up").status == 200
    assert answer(int4_server) == expected

    epoch = int4_server.wait_until_idle()["epoch"]
    int4_server.workers()[-1].kill()
    int4_server.wait_for_epoch(after=epoch)
    assert answer(int4_server) == expected
    int4_server.wait_until_clean()
    int4_server.assert_within_plan()


def test_same_bits_on_any_number_of_threads(serve, model_dir):
    one, three = (serve(*INT4, "--threads", count, model=model_dir) for count in (1, 3))
    assert answer(one) == answer(three)


def test_identity_names_each_lossy_setting(serve):
    def names(*flags):
        info = serve(*flags).client.inference.GetModelInfo(pb.GetModelInfoRequest())
        return info.identity, info.fingerprint

    plain = names()
    assert names("--quantization", "none", "--kv-cache-dtype", "f32") == plain
    lossy = [names(*INT4), names("--quantization", "int8"), names("--kv-cache-dtype", "int8")]
    assert len({name for pair in [plain, *lossy] for name in pair}) == 8


@pytest.mark.parametrize(
    ("quantization", "bad"), [("int8", np.nan), ("int4", np.inf), ("fp8", -np.inf)]
)
def test_weight_that_is_not_finite_fails_requests(serve, tmp_path, quantization, bad):
    weights = TinyModel().weights()
    weights["model.layers.0.mlp.up_proj.weight"][5, 40] = bad
    server = serve("--quantization", quantization, model=TinyModel().write(tmp_path, weights))
    error = error_of(server.client.start("abc", max_tokens=1))
    assert error.code() == grpc.StatusCode.INTERNAL and "finite" in error.details()


def test_matrix_that_a_rank_cuts_inside_a_run_stays_plain(serve):
    """Each rank has three heads of 16 columns."""
    model = TinyModel(hidden_size=96, heads=6)
    server = serve("--quantization", "int8", "--tensor-parallel-size", 2, model=model)
    notice = "leaves 2 of the tensors unquantised, .*o_proj.weight has 48 on one rank"
    wait_for(lambda: re.search(notice, server.log()), "the notice")
    assert distance(server, serve(model=model)) < 0.08


def test_only_matrices_that_stay_plain_are_said_to_be_narrowed(build_dir, tmp_path):
    def notices(model):
        model.write_without_weights(tmp_path)
        shown = plan(build_dir, tmp_path, *INT4, "--dtype", "bfloat16", "--json")
        return json.loads(shown.stdout)["notices"]

    assert notices(TinyModel(dtype="float32")) == []
    assert notices(TinyModel(dtype="float32", intermediate_size=100))[-1] == (
        "the weights that are not quantised are narrowed to bf16 on the CPU"
    )


@pytest.mark.parametrize(
    ("value", "status", "message"),
    [("awq", 1, "this one is not quantised"), ("int3", 2, "takes none, int8, int4 or fp8")],
)
def test_other_values_are_refused(refusal, tiny_model_dir, value, status, message):
    assert message in refusal(tiny_model_dir, "--quantization", value, status=status)


@pytest.mark.parametrize(
    ("settings", "accepted", "other"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "awq_marlin", "gptq"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "gptq", "gguf"),
        ({"quant_method": "fp8"}, "fp8", "compressed-tensors"),
        (None, "gguf", "awq"),
    ],
)
def test_quantised_checkpoint_takes_only_its_own_methods_name(
    build_dir, tmp_path, settings, accepted, other
):
    if settings:
        model = tmp_path
        TinyModel(config={"quantization_config": settings}).write_without_weights(model)
    else:
        converted, _ = tiny_gguf(tmp_path / "text", TinyModel(), lambda _: "Q8_0")
        model = converted.write(tmp_path / "model.gguf")
    table = plan(build_dir, model).stdout
    assert "quantised, as in the checkpoint" in table
    assert plan(build_dir, model, "--quantization", accepted).stdout == table

    def error(value):
        return plan(build_dir, model, "--quantization", value, status=1).stderr

    assert f"this one's is {accepted.removesuffix('_marlin')}" in error(other)
    for value in {"int8", "int4", "fp8"} - {accepted}:
        assert "is quantised already" in error(value)


def test_refusal_names_the_most_accurate_setting_that_starts(build_dir, serve, refusal, tmp_path):
    model = TinyModel(layers=4, hidden_size=512, intermediate_size=2048, heads=8, kv_heads=8)
    folder, sizes = model.write(tmp_path), ("--max-model-len", 2048, "--threads", 1)

    def least_budget(*flags):
        error = plan(build_dir, folder, *sizes, *flags, "--memory", 1, status=1).stderr
        assert "The model fits" not in error
        return int(re.search(r"that works is --memory (\d+)MiB", error)[1]) * MIB

    kv_int8 = ("--kv-cache-dtype", "int8")
    for flags in [kv_int8, ("--quantization", "int8"), INT4, (*INT4, *kv_int8)]:
        budget = ("--memory", least_budget(*flags))
        hint = re.search(r"2048 tokens, if you give ([^.\n]*)", refusal(folder, *sizes, *budget))
        wanted = ("--quantization", "int8", *kv_int8) if flags == INT4 else flags
        assert tuple(hint[1].split()) == wanted

    server = serve(*sizes, *budget, *hint[1].split(), model=folder)
    assert len(server.client.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2
    assert server.peak_rss_bytes() <= budget[1]

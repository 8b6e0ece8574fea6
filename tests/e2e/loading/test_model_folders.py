"""Folders that training and conversion tools leave behind: each runs as meant, or is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.e2e.answers.transcripts import F32_TOLERANCE, transcripts
from tests.e2e.checkpoints import save_checkpoint
from tests.e2e.commands import run_cistern
from tests.e2e.models import TinyModel, random_tokens, write_json
from tests.e2e.reference import Reference

MODEL = TinyModel(dtype="float32")
TIED = TinyModel(dtype="float32", tied=True)
HEAD, NORM = "lm_head.weight", "model.norm.weight"
ONES = np.ones(64, np.float32)


@pytest.fixture
def assert_as_transformers(serve):
    """Checks that a folder gives the logprobs that transformers gives, and returns the log."""

    def check(folder):
        server = serve("--kv-cache-dtype", "f32", model=folder)
        (transcript,) = transcripts(server.client, [random_tokens(20, seed=0)])
        assert Reference(folder).error(*transcript) < F32_TOLERANCE
        return server.log()

    return check


@pytest.fixture
def complaint(build_dir):
    """The line with which `cistern plan` refuses a model, after the checks that `serve` makes."""

    def run(model):
        return run_cistern(build_dir, "plan", model, "--device", "cpu", status=1).stderr

    return run


def edit_config(folder, **fields):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | fields)
    return folder


def write_shards(folder, *shards, listed=None):
    """The index puts each tensor in the first shard that has it, unless `listed` says otherwise."""
    weight_map = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        weight_map = dict.fromkeys(tensors, f"{number}.safetensors") | weight_map
    weight_map = {name: file for name, file in (weight_map | (listed or {})).items() if file}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return folder


def test_one_file_is_taken_before_shards_with_a_notice(assert_as_transformers, tmp_path):
    write_shards(MODEL.write(tmp_path), TinyModel(seed=1).weights())
    assert "and not the shards that model.safetensors.index.json" in assert_as_transformers(
        tmp_path
    )


@pytest.mark.parametrize("listed", [None, "0.safetensors"], ids=["unlisted", "misplaced"])
def test_tensor_counts_wherever_the_index_puts_it(assert_as_transformers, tmp_path, listed):
    TIED.write_without_weights(tmp_path)
    weights = MODEL.weights()
    last = {name: weights.pop(name) for name in (HEAD, NORM)}
    assert_as_transformers(write_shards(tmp_path, weights, last, listed={HEAD: listed}))


def test_tensor_in_two_shards_must_be_the_same(assert_as_transformers, complaint, tmp_path):
    MODEL.write_without_weights(tmp_path)
    weights = MODEL.weights()
    head = {HEAD: weights.pop(HEAD)}
    assert_as_transformers(write_shards(tmp_path, weights, head | {NORM: weights[NORM]}))
    message = complaint(write_shards(tmp_path, weights, head | {NORM: ONES}))
    assert f"1.safetensors: tensor {NORM} is also in 0.safetensors with other values" in message


@pytest.mark.parametrize("place", ["start", "middle", "end"])
def test_bytes_that_no_tensor_covers_are_refused(complaint, tmp_path, place):
    from safetensors import SafetensorError, safe_open

    path = MODEL.write(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    at = {"start": 0, "middle": header[HEAD]["data_offsets"][0], "end": len(body)}[place]
    for entry in header.values():
        if entry.get("data_offsets", [-1])[0] >= at:
            entry["data_offsets"] = [offset + 16 for offset in entry["data_offsets"]]
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body[:at] + bytes(16) + body[at:])
    with pytest.raises(SafetensorError):
        safe_open(path, "numpy")
    assert f"{path}: no tensor covers the 16 bytes from byte" in complaint(tmp_path)


@pytest.mark.parametrize("beside_weights", [False, True], ids=["alone", "beside-weights"])
def test_adapter_is_refused_with_the_remedy(complaint, tmp_path, beside_weights):
    if beside_weights:
        MODEL.write(tmp_path)
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 8})
    save_file(
        {"base_model.model.lm_head.lora_A.weight": ONES}, tmp_path / "adapter_model.safetensors"
    )
    message = complaint(tmp_path)
    assert "adapter_config.json describes a LoRA" in message
    assert "merge_and_unload" in message


def test_a_file_is_taken_for_gguf_by_its_name_or_its_start(complaint, tmp_path):
    file = tmp_path / "model-Q4_K_M.gguf"
    file.write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    MODEL.write_without_weights(tmp_path)
    assert f"{file}: general.architecture is missing" in complaint(tmp_path)
    assert "general.architecture is missing" in complaint(file.rename(tmp_path / "sha256-0123"))
    assert "is not a GGUF file. Name the folder" in complaint(tmp_path / "tokenizer.json")


def test_weights_file_that_the_config_names_is_not_passed_over(complaint, tmp_path):
    save_file(TinyModel(seed=1).weights(), MODEL.write(tmp_path) / "tuned.safetensors")
    message = complaint(edit_config(tmp_path, transformers_weights="tuned.safetensors"))
    assert "transformers_weights names tuned.safetensors" in message


@pytest.mark.parametrize("hidden", [{"rope_theta": 1e6}, {"partial_rotary_factor": 0.5}], ids=list)
def test_rope_scaling_may_not_hide_rope_parameters(complaint, tmp_path, hidden):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    edit_config(
        MODEL.write(tmp_path), rope_theta=None, rope_scaling=scaling, rope_parameters=hidden
    )
    (field,) = hidden
    assert f"rope_scaling: replaces rope_parameters, whose {field} of" in complaint(tmp_path)


def test_trained_folder_loads_and_says_what_is_skipped(assert_as_transformers, tmp_path):
    names = ["v_head.summary.weight", "v_head.summary.bias", "model.mm_projector.weight"]
    names += ["score.weight", "mtp.layers.0.mlp.up_proj.weight"]
    MODEL.write(tmp_path, MODEL.weights() | dict.fromkeys(names, ONES))
    scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    edit_config(tmp_path, rope_scaling=scaling, rope_parameters={"rope_theta": 500.0})
    log = assert_as_transformers(edit_config(tmp_path, architectures=["FSDPLlamaForCausalLM"]))
    assert f"does not use: {', '.join(sorted(names)[:4])} and 1 more" in log


def test_model_saved_without_its_head_loads(assert_as_transformers, tmp_path):
    TIED.write(
        tmp_path, {name.removeprefix("model."): each for name, each in TIED.weights().items()}
    )
    log = assert_as_transformers(edit_config(tmp_path, architectures=["LlamaModel"]))
    assert "the architecture LlamaModel, which runs as LlamaForCausalLM" in log


def test_settings_of_other_families_get_a_notice(assert_as_transformers, tmp_path):
    fields = {"logits_scaling": 8.0, "residual_multiplier": 1.0, "clip_qkv": None}
    log = assert_as_transformers(edit_config(MODEL.write(tmp_path), **fields))
    assert [field for field in fields if f"has {field}, which a llama" in log] == ["logits_scaling"]


def test_gpt2_takes_llamas_name_for_its_heads(assert_as_transformers, tmp_path):
    shape = {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 1024}
    save_checkpoint(tmp_path, "gpt2", "float32", **shape)
    assert_as_transformers(edit_config(tmp_path, num_attention_heads=2))


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.2.input_layernorm.weight",
        "model.embed_layernorm.weight",
        "norm.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight",
        "logit_scale",
    ],
)
def test_tensor_that_could_change_the_answer_is_not_skipped(complaint, tmp_path, name):
    assert f"{name} has no place" in complaint(
        MODEL.write(tmp_path, MODEL.weights() | {name: ONES})
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"architectures": ["FSDPLlamaForSequenceClassification"]}, "not a model that generates"),
        ({"architectures": ["LlamaRewardModel"]}, "not a model that generates"),
        (
            {"architectures": ["MyForCausalLM"], "auto_map": {"AutoModelForCausalLM": "my.My"}},
            "needs the code in auto_map",
        ),
        ({"text_config": {"quantization_config": {"bits": 4}}}, "quant_method: is missing"),
    ],
    ids=["classifier", "reward", "own-code", "quantised-inside"],
)
def test_config_of_another_kind_of_model_is_refused(complaint, tmp_path, fields, words):
    assert words in complaint(edit_config(MODEL.write(tmp_path), **fields))

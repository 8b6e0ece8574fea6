"""Small random checkpoints that transformers saves, and the same rewritten as families it lacks."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.e2e.models import write_json, write_tokenizer

LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TORCH_SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]

_LLAMA_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_VISION_SHAPE = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}


def save_checkpoint(
    folder: Path, family: str, dtype: str = "bfloat16", shard: str = "1GB", **settings: Any
) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if family != "gpt2":
        settings = _LLAMA_SHAPE | settings
    vocab_size = settings["vocab_size"]
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION_SHAPE}
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # A new model has zero biases, unit norms and flat logits, which would hide most mistakes.
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            num_inputs = weight.shape[0 if ".c_" in name else 1]  # GPT-2's are transposed.
            weight.normal_(0, 1.5 / num_inputs**0.5)
        else:
            is_scale = name.endswith(".weight") and not family.startswith("gemma")
            weight.normal_(1 if is_scale else 0, 0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder, vocab_size)
    return folder


def edit_weights(folder: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    save_file(edit(load(path.read_bytes())), path, {"format": "pt"})


def convert_to_torch(folder: Path, tied: bool = False, sharded: bool = True) -> Path:
    """Replaces the safetensors file. Each shard's tensors are views of one storage."""
    import torch
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if tied:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    if not sharded:
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder
    weight_map = {name: TORCH_SHARDS[index % 2] for index, name in enumerate(tensors)}
    write_json(folder / "pytorch_model.bin.index.json", {"weight_map": weight_map})
    for shard in TORCH_SHARDS:
        own = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        storage = torch.cat([tensor.flatten() for tensor in own.values()])
        views = storage.split([tensor.numel() for tensor in own.values()])
        torch.save({name: v.view(own[name].shape) for name, v in zip(own, views)}, folder / shard)
    return folder


def _copy_as(llama: Path, folder: Path, family: dict[str, Any], *kept_fields: str) -> None:
    """Copies a checkpoint, with only those fields of config.json that the other family has."""
    shutil.copytree(llama, folder)
    config = json.loads((llama / "config.json").read_text())
    shape = (_LLAMA_SHAPE.keys() - {"num_key_value_heads", "max_position_embeddings"}) | {
        "hidden_act",
        "rms_norm_eps",
        *kept_fields,
    }
    kept = {field: config[field] for field in shape}
    write_json(folder / "config.json", {**kept, "torch_dtype": config["dtype"], **family})


def _fuse_qkv(weights: dict[str, Any], name: str, num_groups: int) -> dict[str, Any]:
    """Each group's queries, then its keys, then its values."""
    import torch

    for queries in [each for each in weights if ".q_proj." in each]:
        parts = [weights.pop(queries.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        groups = torch.cat([part.unflatten(0, (num_groups, -1)) for part in parts], dim=1)
        weights[queries.replace("q_proj", name)] = groups.flatten(0, 1)
    return weights


def rewrite_as_internlm2(llama: Path, folder: Path) -> Path:
    """The same model, with the dynamic RoPE scaling that InternLM2 is published with."""
    config = json.loads((llama / "config.json").read_text())
    family = {
        "model_type": "internlm2",
        "architectures": ["InternLM2ForCausalLM"],
        "bias": config["attention_bias"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    _copy_as(llama, folder, family, "num_key_value_heads", "max_position_embeddings")
    words = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention",
        "o_proj": "wo",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }
    edit_weights(
        folder,
        lambda weights: {
            ".".join(words.get(word, word) for word in name.split(".")): weight
            for name, weight in _fuse_qkv(weights, "wqkv", config["num_key_value_heads"]).items()
        },
    )
    return folder


def rewrite_as_baichuan(llama: Path, folder: Path, alibi: bool = False) -> Path:
    """Also normalises the Llama's own head, after which the two are the same but for ALiBi."""
    import torch

    family = {
        "model_type": "baichuan",
        "architectures": ["BaichuanForCausalLM"],
        "model_max_length": _LLAMA_SHAPE["max_position_embeddings"],
    }
    _copy_as(llama, folder, family, *([] if alibi else ["max_position_embeddings"]))
    edit_weights(folder, lambda weights: _fuse_qkv(weights, "W_pack", num_groups=1))

    def normalise(weights: dict[str, Any]) -> dict[str, Any]:
        head = torch.nn.functional.normalize(weights["lm_head.weight"].float())
        return weights | {"lm_head.weight": head}

    edit_weights(llama, normalise)
    return folder

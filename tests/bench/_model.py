"""The real model that benchmarks run."""

from pathlib import Path

from huggingface_hub import snapshot_download


def default_model(size: str = "135M") -> Path:
    """Its folder, downloaded if need be."""
    files = ["*.json", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files))

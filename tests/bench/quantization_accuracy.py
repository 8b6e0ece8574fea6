"""Measures how far each format of weights and of the KV cache moves a real model's predictions.

    ./run benchmark quantization_accuracy --sizes 135M 360M --gguf-dir DIR

The measure is the KL divergence over the whole vocabulary, in nats, from the 16-bit checkpoint
computed in f32. Every row comes from Cistern's own loader and CPU kernels, in the arithmetic that
--dtype auto picks. DIR holds SmolLM2-SIZE-TYPE.gguf, as llama-quantize writes them without an
importance matrix. Exits with 1 if int8 or int4 is less accurate than the docs promise.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tests.bench._model import default_model
from tests.bench.quantization_texts import CHATS, PROSE

GGUF_TYPES = ["Q8_0", "Q4_K_M", "Q4_0"]
MAX_INT8_KL = 0.006
MAX_INT4_KL_OF_Q4_0 = 0.75
MAX_INT4_BYTES_OF_Q4_0 = 1.1

Logprobs = NDArray[np.float32]


@dataclass(frozen=True)
class Setting:
    model: Path
    quantization: str = "none"
    kv_cache_dtype: str = "auto"


@dataclass
class Run:
    weights_bytes: int
    load_seconds: float
    logprobs: Logprobs  # [positions, vocabulary]


def texts_for(folder: Path) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    chats = [
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"
        for question, answer in CHATS
    ]
    return [tokenizer.encode(text).ids for text in [*chats, *PROSE]]


def run(build_dir: Path, setting: Setting, texts: list[list[int]], threads: int) -> Run:
    driver = build_dir / "test-bin/logits_driver"
    flags = [setting.quantization, setting.kv_cache_dtype, str(threads)]
    lines = "".join(" ".join(map(str, text)) + "\n" for text in texts)
    output = subprocess.check_output([driver, setting.model, *flags], input=lines.encode())
    end = output.index(b"\n")
    weights_bytes, seconds, vocab_size = output[:end].split()
    logits = np.frombuffer(output, np.float32, offset=end + 1).reshape(-1, int(vocab_size)).copy()
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum(dtype=np.float64))
    return Run(int(weights_bytes), float(seconds), logits)


def divergences(expected: Logprobs, found: Logprobs) -> NDArray[np.float64]:
    """One for each position."""
    pairs = zip(expected, found, strict=True)
    return np.array([(np.exp(p) * (p - q)).sum(dtype=np.float64) for p, q in pairs])


def settings_for(folder: Path, size: str, gguf_dir: Path | None) -> Iterator[tuple[str, Setting]]:
    yield "16 bits", Setting(folder)
    for quantization in ("int8", "fp8", "int4"):
        yield quantization, Setting(folder, quantization)
    if gguf_dir:
        for name in GGUF_TYPES:
            yield name, Setting(gguf_dir / f"SmolLM2-{size}-{name}.gguf")
    for dtype in ("int8", "fp8"):
        yield f"16 bits, {dtype} KV", Setting(folder, kv_cache_dtype=dtype)
    yield "int4, int8 KV", Setting(folder, "int4", "int8")


def measure(size: str, options: argparse.Namespace) -> Iterator[str]:
    """Prints a table, and yields each promise that is broken."""
    folder = default_model(size)
    texts = texts_for(folder)
    exact = run(options.build_dir, Setting(folder, kv_cache_dtype="f32"), texts, options.threads)
    print(f"\nSmolLM2-{size}-Instruct, {len(exact.logprobs)} positions\n")
    print("| Format | Weights, MiB | Mean KL | Standard error | Same top token | Load, s |")
    print("|---|--:|--:|--:|--:|--:|")
    kl, size_bytes = {}, {}
    for name, setting in settings_for(folder, size, options.gguf_dir):
        if options.only and name not in options.only:
            continue
        found = run(options.build_dir, setting, texts, options.threads)
        each = divergences(exact.logprobs, found.logprobs)
        agreement = np.mean(exact.logprobs.argmax(1) == found.logprobs.argmax(1))
        kl[name], size_bytes[name] = each.mean(), found.weights_bytes
        print(
            f"| {name} | {found.weights_bytes / 2**20:.1f} | {each.mean():.5f} | "
            f"{each.std() / len(each) ** 0.5:.5f} | {agreement:.1%} | {found.load_seconds:.1f} |",
            flush=True,
        )
    if "int8" in kl and not kl["int8"] <= MAX_INT8_KL:
        yield f"{size}: int8's divergence is over {MAX_INT8_KL}"
    if {"int4", "Q4_0"} <= kl.keys():
        kl_ratio, bytes_ratio = kl["int4"] / kl["Q4_0"], size_bytes["int4"] / size_bytes["Q4_0"]
        print(f"\nint4 has {kl_ratio:.2f} of Q4_0's divergence, in {bytes_ratio:.3f} of its bytes.")
        if not (kl_ratio <= MAX_INT4_KL_OF_Q4_0 and bytes_ratio <= MAX_INT4_BYTES_OF_Q4_0):
            yield f"{size}: int4 is not far enough ahead of Q4_0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M"], choices=["135M", "360M", "1.7B"])
    parser.add_argument("--gguf-dir", type=Path)
    parser.add_argument("--only", nargs="+", metavar="FORMAT", help="these rows of the table")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    options = parser.parse_args()
    broken = [promise for size in options.sizes for promise in measure(size, options)]
    sys.exit("\n".join(broken) or 0)


if __name__ == "__main__":
    main()

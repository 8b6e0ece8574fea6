"""Measures how far Cistern's and llama.cpp's logprobs are from the exact ones for a GGUF file.

llama.cpp samples answers to 16 questions, and Cistern scores the same tokens. The reference is
transformers in float32, on the values that the gguf package unpacks. Exits with 1 if Cistern is the
further.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM

from tests.bench.compare import add_llama_arguments, describe_machine
from tests.bench.comparison import models
from tests.bench.comparison.chats import Chats
from tests.bench.comparison.measures import MEASURES
from tests.bench.comparison.servers import Cistern, LlamaCpp, complete

ANSWER_TOKENS = 128
CONTEXT = 256
DEFAULT_MODELS = ["smollm2-360m-q8_0", "smollm2-360m-q4_k_m"]

Tokens = list[int]


def sample_answers(
    peer: LlamaCpp, model: models.Model, setting: str
) -> tuple[list[Tokens], list[float]]:
    """Each prompt with its answer, and the logprobs of all the answers' tokens."""
    texts, logprobs = [], []
    with peer.serving(model, setting, 1, CONTEXT) as server:
        for seed, prompt in enumerate(Chats(model, MEASURES["chats-16"].load).prompts):
            reply = complete(
                server.port,
                prompt=prompt,
                max_tokens=ANSWER_TOKENS,
                temperature=1,
                seed=seed,
                logprobs=1,
            )
            answer = reply["choices"][0]["logprobs"]["content"]
            # It reports a character of several tokens as one entry.
            if len(answer) == ANSWER_TOKENS:
                texts.append(prompt + [token["id"] for token in answer])
                logprobs += [token["logprob"] for token in answer]
    return texts, logprobs


def score_with_cistern(cistern: Cistern, model: models.Model, texts: list[Tokens]) -> list[float]:
    with cistern.serving(model, "auto", 1, CONTEXT) as server:
        reply = complete(server.port, prompt=texts, max_tokens=0, echo=True, logprobs=0)
    scored = (choice["logprobs"]["token_logprobs"] for choice in reply["choices"])
    return [logprob for text in scored for logprob in text[-ANSWER_TOKENS:]]


def score_exactly(gguf: Path, texts: list[Tokens]) -> list[float]:
    network = AutoModelForCausalLM.from_pretrained(
        gguf.parent, gguf_file=gguf.name, dtype=torch.float32
    )
    logprobs: list[float] = []
    with torch.no_grad():
        for text in texts:
            logits = network(torch.tensor([text])).logits[0, -ANSWER_TOKENS - 1 : -1]
            answer = torch.tensor(text[-ANSWER_TOKENS:])
            logprobs += logits.log_softmax(-1).gather(1, answer[:, None]).flatten().tolist()
    return logprobs


def mean_error(logprobs: list[float], exact: list[float]) -> float:
    return fmean(abs(ours - theirs) for ours, theirs in zip(logprobs, exact, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run benchmark gguf_fidelity", description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=list(filter(models.is_gguf, models.TITLES)),
        default=DEFAULT_MODELS,
    )
    add_llama_arguments(add)
    add("--llama-setting", default="as stored", help='or "as stored, flash attention"')
    add("--build-dir", type=Path, default=Path("build"), metavar="DIR")
    add("--work-dir", type=Path, default=Path("build/compare"), metavar="DIR")
    args = parser.parse_args()
    if not args.llama_server:
        parser.error("--llama-server is needed")
    args.work_dir.mkdir(parents=True, exist_ok=True)
    peer = LlamaCpp(args.llama_server, args.llama_converter, args.llama_flags, args.work_dir)
    cistern = Cistern(args.build_dir / "bin" / "cistern")

    print(f"{describe_machine()}\n\n| Mean error of a logprob | Tokens | Cistern | llama.cpp |")
    print("|---|--:|--:|--:|")
    is_further = False
    for name in args.models:
        model = models.prepare(name, args.work_dir)
        assert model.gguf
        peer.quantize(model)
        texts, peer_logprobs = sample_answers(peer, model, args.llama_setting)
        exact = score_exactly(model.gguf, texts)
        ours = mean_error(score_with_cistern(cistern, model, texts), exact)
        theirs = mean_error(peer_logprobs, exact)
        print(f"| {models.TITLES[name]} | {len(exact):,} | {ours:.4f} | {theirs:.4f} |", flush=True)
        is_further |= ours > theirs
    return int(is_further)


if __name__ == "__main__":
    sys.exit(main())

"""Times transformers, for libraries.py. A job is one batch, of equal lengths."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_ROWS_PER_TILE = 256  # Faster than all the logits at once.


class _Arrivals:
    """A streamer, which is handed the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompts: Any, max_tokens: int) -> dict[str, float]:
    arrivals = _Arrivals()
    began = time.perf_counter()
    output = model.generate(prompts, max_new_tokens=max_tokens, do_sample=False, streamer=arrivals)
    return {
        "seconds": arrivals.times[-1] - began,
        "first_token_seconds": arrivals.times[1] - began,
        "output_tokens": output.numel() - prompts.numel(),
    }


def score(model: Any, prompts: Any) -> dict[str, float]:
    began = time.perf_counter()
    hidden = model.model(prompts, use_cache=False)[0][0, :-1]
    for rows, targets in zip(hidden.split(_ROWS_PER_TILE), prompts[0, 1:].split(_ROWS_PER_TILE)):
        torch.nn.functional.cross_entropy(model.lm_head(rows).float(), targets, reduction="none")
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "first_token_seconds": seconds, "output_tokens": 0}


def main(folder: str, dtype: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    model.generation_config.eos_token_id = None
    with torch.inference_mode():
        for job in map(json.loads, sys.stdin):
            prompts = torch.tensor(job["prompts"])
            if job["score"]:
                timing = score(model, prompts)
            else:
                timing = generate(model, prompts, job["max_tokens"][0])
            print(json.dumps(timing), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

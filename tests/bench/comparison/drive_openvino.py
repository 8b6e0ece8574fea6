"""Times OpenVINO GenAI, for libraries.py. It runs in OpenVINO's own environment."""

import json
import sys
import time
from collections import deque
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]


def _ids(prompt: list[int]) -> Any:
    return openvino.Tensor(np.array([prompt], dtype=np.int64))


def _greedy(max_tokens: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True, do_sample=False)


class Stateful:
    """One request at a time, without paged attention."""

    def __init__(self, folder: str, properties: dict[str, object]) -> None:
        self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def time(self, job: Any) -> dict[str, float]:
        ids, config = _ids(job["prompts"][0]), _greedy(job["max_tokens"][0])
        began = time.perf_counter()
        result = self._pipeline.generate(ids, config)
        return {
            "seconds": time.perf_counter() - began,
            "first_token_seconds": result.perf_metrics.get_ttft().mean / 1e3,
            "output_tokens": len(result.tokens[0]),
        }


class Paged:
    """Continuous batching, as in OpenVINO's model server."""

    def __init__(self, folder: str, properties: dict[str, object]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 1  # In GB. Left unset, it is grown during the run.
        scheduler.max_num_batched_tokens = 512
        scheduler.enable_prefix_caching = False
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def time(self, job: Any) -> dict[str, float]:
        waiting = deque(enumerate(zip(job["prompts"], job["max_tokens"])))
        running: list[Any] = []
        first_token_seconds, output_tokens = 0.0, 0
        began = time.perf_counter()
        while waiting or running:
            while waiting and len(running) < job["streams"]:
                index, (prompt, max_tokens) = waiting.popleft()
                running.append(self._pipeline.add_request(index, _ids(prompt), _greedy(max_tokens)))
            self._pipeline.step()
            for handle in running:
                while handle.can_read():
                    output_tokens += sum(len(each.generated_ids) for each in handle.read().values())
            if output_tokens and not first_token_seconds:
                first_token_seconds = time.perf_counter() - began
            running = [h for h in running if h.get_status() == genai.GenerationStatus.RUNNING]
        return {
            "seconds": time.perf_counter() - began,
            "first_token_seconds": first_token_seconds,
            "output_tokens": output_tokens,
        }


def main(folder: str, setting: str, threads: str) -> None:
    _, cache, mode = setting.split(", ")
    # Its default would quantise the KV cache to 8 bits. It computes in bf16 wherever the CPU can.
    properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": cache.split()[0]}
    pipeline = Paged(folder, properties) if mode == "paged" else Stateful(folder, properties)
    for job in map(json.loads, sys.stdin):
        print(json.dumps(pipeline.time(job)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

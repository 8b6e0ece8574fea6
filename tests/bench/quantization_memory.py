"""Shows that SmolLM2-1.7B, quantised as it loads, serves a context of 4,096 tokens within 2 GiB.

    ./run benchmark quantization_memory

The peak is the sum of every process's VmHWM, so it includes loading. Exits with 1 if that is over
the plan, or if a request that fills the context does not end as it should.
"""

import argparse
import time
from pathlib import Path

from tests.bench._model import default_model
from tests.e2e.server import GIB, MIB, Server

CONTEXT = 4096
ANSWER_TOKENS = 16
FLAGS = ("--quantization", "int4", "--kv-cache-dtype", "int8", "--memory", "2GiB")
OPENING = "The key to the shed is hidden under the blue flowerpot.\n\n"
FILLER = "On day {} the gardener watered the beans and swept the path. "
ENDING = "\n\nThe key to the shed is hidden under the"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    options = parser.parse_args()
    model = default_model("1.7B")
    flags = (*FLAGS, "--max-model-len", CONTEXT, "--threads", options.threads)

    start = time.monotonic()
    with Server(options.build_dir, model, *flags) as server:
        print(f"{server.output()}\nReady after {time.monotonic() - start:.1f} s.")
        after_loading = server.peak_rss_bytes()

        def encode(text: str) -> list[int]:
            return list(server.post("/tokenize", {"prompt": text}).json()["tokens"])

        ending = encode(ENDING)
        diary = encode(OPENING + "".join(map(FILLER.format, range(CONTEXT // 10))))
        prompt = diary[: CONTEXT - ANSWER_TOKENS - len(ending)] + ending
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
        reply = server.post("/v1/completions", body, timeout=3600).json()
        print(f"{reply['usage']['total_tokens']} tokens, ending in {reply['choices'][0]['text']!r}")
        print(
            f"Peak: {after_loading / MIB:.1f} MiB after loading, and "
            f"{server.peak_rss_bytes() / MIB:.1f} MiB after the request."
        )
        assert reply["usage"]["total_tokens"] == CONTEXT
        assert reply["choices"][0]["text"].startswith(" blue flowerpot")
        assert server.plan["host"]["total"] <= 2 * GIB
        server.assert_within_plan()


if __name__ == "__main__":
    main()

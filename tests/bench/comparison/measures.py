"""What is measured, and the bars that Cistern must clear."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

CISTERN, LLAMA_CPP, OPENVINO, TRANSFORMERS = "cistern", "llama.cpp", "openvino", "transformers"
ENGINE_TITLES = {
    CISTERN: "Cistern",
    LLAMA_CPP: "llama.cpp",
    OPENVINO: "OpenVINO",
    TRANSFORMERS: "transformers",
}


class Kind(Enum):
    DECODE = auto()  # Tokens after the first, a second.
    THROUGHPUT = auto()  # Output tokens a second, over the whole run.
    CHATS = auto()  # The same, on real questions in the model's chat template.
    PREFILL = auto()  # Prompt tokens a second, until the first output token.
    SCORE = auto()  # Prompt tokens a second, with the logprob of each.
    START = auto()  # Seconds from starting the process to the first token.


@dataclass(frozen=True)
class Load:
    """Greedy requests, `streams` at a time. Lengths are drawn evenly from (least, most)."""

    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    requests: int = 1
    streams: int = 1

    @property
    def context(self) -> int:
        return self.prompt_tokens[1] + self.output_tokens[1]

    def scaled(self, scale: float) -> "Load":
        """Shorter and fewer requests, on as many streams."""

        def shorter(lengths: tuple[int, int]) -> tuple[int, int]:
            least, most = (max(math.ceil(length * scale), min(length, 3)) for length in lengths)
            return least, most

        requests = max(math.ceil(self.requests * scale), self.streams)
        return Load(
            shorter(self.prompt_tokens), shorter(self.output_tokens), requests, self.streams
        )


@dataclass(frozen=True)
class Bar:
    share: float | None = None  # Of the machine's ceiling.
    leads: Mapping[str, float] = field(default_factory=dict)  # So many times as fast as a peer.
    # No lead is needed at this share of the ceiling, or under this time.
    enough_share: float | None = None
    enough_seconds: float | None = None


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    kind: Kind
    load: Load
    bar: Bar
    engines: tuple[str, ...] = tuple(ENGINE_TITLES)
    is_slow: bool = False
    bf16_bar: Bar | None = None  # In place of `bar`, on a CPU with bf16 instructions.
    gguf_bar: Bar = Bar()  # In place of both, on a quantised file.
    avx2_gguf_bar: Bar | None = None  # In place of that, on AVX2 alone.
    settings_from: str | None = None  # The measure whose trial picks the type of the weights.

    def load_for(self, model: str) -> Load:
        if model == "qwen":
            return replace(self.load, requests=min(self.load.requests, 16))
        return self.load


_PREFILL_BAR = Bar(share=0.55, leads={LLAMA_CPP: 1.5}, enough_share=0.75)

_ALL = [
    Measure(
        "decode-1",
        "Decode, one stream",
        Kind.DECODE,
        Load((8, 8), (96, 96)),
        Bar(share=0.75, leads={LLAMA_CPP: 1, OPENVINO: 1, TRANSFORMERS: 1}),
        gguf_bar=Bar(share=0.8, leads={LLAMA_CPP: 1.25}),
    ),
    Measure(
        "decode-16",
        "Decode, 16 streams",
        Kind.THROUGHPUT,
        Load((4, 4), (48, 48), requests=16, streams=16),
        Bar(leads={LLAMA_CPP: 2}),
    ),
    Measure(
        "chats-16",
        "16 chats",
        Kind.CHATS,
        Load((32, 64), (64, 64), requests=16, streams=16),
        Bar(leads={LLAMA_CPP: 1, OPENVINO: 1}),
        engines=(CISTERN, LLAMA_CPP, OPENVINO),  # transformers' batches would need padding.
        bf16_bar=Bar(leads={LLAMA_CPP: 2, OPENVINO: 1.3}),
        gguf_bar=Bar(leads={LLAMA_CPP: 2.5}),
        avx2_gguf_bar=Bar(leads={LLAMA_CPP: 1.5}),
    ),
    Measure(
        "prefill-512",
        "Prefill, 512 tokens",
        Kind.PREFILL,
        Load((512, 512), (1, 1)),
        _PREFILL_BAR,
        bf16_bar=Bar(leads={LLAMA_CPP: 1.6, OPENVINO: 1}),
        gguf_bar=Bar(leads={LLAMA_CPP: 2, OPENVINO: 1}),
        avx2_gguf_bar=Bar(leads={LLAMA_CPP: 1.5}),
    ),
    Measure(
        "prefill-4096",
        "Prefill, 4,096 tokens",
        Kind.PREFILL,
        Load((4096, 4096), (1, 1)),
        _PREFILL_BAR,
        is_slow=True,
        settings_from="prefill-512",
    ),
    Measure(
        "mixed",
        "Mixed requests, 16 at a time",
        Kind.THROUGHPUT,
        Load((64, 512), (16, 128), requests=64, streams=16),
        Bar(leads={LLAMA_CPP: 1.6}),
        engines=(CISTERN, LLAMA_CPP, OPENVINO),  # transformers' generate has fixed batches.
        is_slow=True,
        settings_from="prefill-512",
    ),
    Measure(
        "score",
        "Scoring 2,048 tokens",
        Kind.SCORE,
        Load((2048, 2048), (1, 1)),
        Bar(leads={TRANSFORMERS: 1}),
        engines=(CISTERN, TRANSFORMERS),
        settings_from="prefill-512",
    ),
    Measure(
        "start",
        "Start to first token",
        Kind.START,
        Load((8, 8), (1, 1)),
        Bar(leads={LLAMA_CPP: 1}, enough_seconds=1),
        engines=(CISTERN, LLAMA_CPP),
    ),
]
MEASURES = {measure.name: measure for measure in _ALL}


def speed(kind: Kind, figure: float) -> float:
    """More is better."""
    return 1 / figure if kind is Kind.START else figure

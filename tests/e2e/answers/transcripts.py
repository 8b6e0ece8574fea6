"""Prompts of many kinds, and what a server reports about them, to compare with a reference."""

from collections.abc import Sequence

from tests.e2e.choices import Position, Prompt
from tests.e2e.client import Client, collect, pb

F32_TOLERANCE = 2e-3

PROMPTS = [
    "Water",
    "The longest river in South America is",
    "def median(values):\n    ordered = sorted(values)\n",
    "SELECT name, count(*) FROM orders WHERE",
    '{"id": 7041, "tags": ["red", "blue"], "price":',
    "17 * 23 = 391\n18 * 23 =",
    "Dear Ms. Okafor,\n\nThank you for your letter of 3 March.",
    "Il pleuvait depuis trois jours, et la citerne",
    "Der Zug nach München fährt heute",
    "雨水从屋顶流进水箱，",
    "Вода в колодце была холодной",
    "Best. Day. Ever!!! 🎉🎉 just got",
    "    \t\n\n\r\n   ",
    "ha " * 40,
    "| Planet | Moons |\n|---|---|\n| Earth | 1 |\n| Mars |",
    "\\begin{equation}\n\\int_0^1 x^2 \\, dx =",
    "Q: Why does ice float?\nA:",
    "WARNING: DISK /dev/sda1 IS 97% FULL",
    "zxqv 9f3k ~~ @@ plorg_ 0x7ffe",
    "Whisk two eggs with a pinch of salt, then",
    pb.Chat(messages=[{"role": "user", "content": "Name three uses of a barrel."}]),
    " ".join(f"On day {day} the tank held {day * 37 % 101} litres." for day in range(1, 36)),
]


def transcripts(
    client: Client, prompts: Sequence[Prompt]
) -> list[tuple[list[int], list[Position]]]:
    """For each prompt, all its tokens and the logprobs of all but the first."""
    calls = [
        client.start(
            prompt,
            max_tokens=12,
            temperature=index % 2,
            seed=index,
            ignore_eos=True,
            logprobs=5,
            prompt_logprobs={"top": 5},
        )
        for index, prompt in enumerate(prompts)
    ]
    results = []
    for prompt, (choice,) in zip(prompts, map(collect, calls)):
        tokens = (prompt if isinstance(prompt, list) else client.tokenize(prompt)) + choice.tokens
        reported = choice.prompt_logprobs + choice.logprobs
        assert (len(choice.tokens), len(reported)) == (12, len(tokens) - 1)
        results.append((tokens, reported))
    return results

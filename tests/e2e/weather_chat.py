"""A conversation with tools, and a model that recites replies to it."""

import json
from pathlib import Path
from typing import Any

from tests.e2e.models import CHAT_TEMPLATE
from tests.e2e.scripted_model import ScriptedModel
from tests.e2e.server import Server

THOUGHT, ANSWER = "Which “city”?\nBoth.", 'Let me look: "é😀" now.'
ARGUMENTS = ['{"city": "Oslo \\"}"}', '{"city": "東京"}']
REPORT = {"city": "Tromsø", "degrees": -3}
SCRIPTS = {
    "thought": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}",
    "calls": "<think>\nTwo of them, then.\n</think>\n\n"
    + "\n".join(
        f'<tool_call>\n{{"name": "weather", "arguments": {each}}}\n</tool_call>'
        for each in ARGUMENTS
    ),
    "report": json.dumps(REPORT, ensure_ascii=False),
}

# Shows every field that a message can have, but knows nothing of tools.
TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ turn.content }}",
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ turn.name }}{{ turn.mood }}{{ turn.content }}",
).replace("{% endfor %}", "{% endfor %}{{ reasoning_effort }}")

# Its properties are not in alphabetical order.
SCHEMA = {
    "type": "object",
    "properties": {"degrees": {"enum": [-3, 20]}, "city": {"enum": ["Tromsø", "Lima"]}},
    "required": ["degrees", "city"],
    "additionalProperties": False,
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS: list[dict[str, Any]] = [
    {"name": "weather", "description": "Today's, “anywhere”.", "parameters": PARAMETERS},
    {"name": "report", "parameters": SCHEMA, "strict": True},
    {"name": "time"},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

QUESTION = [{"role": "user", "content": "Is it cold?"}]
CALLS = [
    {"id": f"call{index}", "type": "function", "function": {"name": "weather", "arguments": text}}
    for index, text in enumerate(ARGUMENTS)
]
HISTORY: list[dict[str, Any]] = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it cold? <|im_end|>", "name": "Ann", "mood": [1, "é"]},
    {"role": "assistant", "content": None, "reasoning": THOUGHT, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call0", "content": "Snow"},
    {"role": "tool", "tool_call_id": "call1", "content": "Rain"},
]


class WeatherServer(Server):
    """`script(name)` gives the sampling fields with which a request gets that reply."""

    def __init__(self, build_dir: Path, folder: Path) -> None:
        self._scripted = ScriptedModel(folder, SCRIPTS)
        flags = ("--chat-template", TEMPLATE, "--kv-cache-tokens", 4096, "--threads", 1)
        super().__init__(build_dir, folder, *flags)

    def script(self, name: str) -> dict[str, Any]:
        first = self._scripted.tokens[name][0]
        return {**self._scripted.fields_for(name), "logit_bias": {first: 10}}

    def chat_over_http(self, messages: object, **fields: object) -> Any:
        body = {"messages": messages, "return_token_ids": True, **fields}
        reply = self.post("/v1/chat/completions", body)
        assert reply.status == 200, reply.body
        return reply.json()

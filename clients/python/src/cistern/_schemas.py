"""Schemas, and the answers that match them. Pydantic's classes are known by their methods."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ._errors import ParseError
from ._options import ModelClass, Schema
from ._results import Choice, Completion

Parser: TypeAlias = Callable[[str], Any]

_CUT_SHORT = {
    "length": "it reached max_tokens or the end of the context",
    "abort": "the request was aborted",
}


def schema_text(schema: Schema) -> str:
    """Keeps the order of the keys, which is the order in which properties are generated."""
    if isinstance(schema, str):
        return schema
    if isinstance(schema, type) and isinstance(schema, ModelClass):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError("a schema is a dict, the text of one, or a Pydantic class")
    return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)


def parser_for(options: Mapping[str, Any]) -> Parser | None:
    """None unless the options ask for JSON."""
    schema = options.get("json_schema")
    if isinstance(schema, ModelClass):
        return schema.model_validate_json
    return json.loads if schema is not None or options.get("json_object") else None


def add_parsed(completion: Completion, parse: Parser | None) -> Completion:
    """Gives each choice its `parsed`, and then raises ParseError if any could not have one."""
    if parse is None:
        return completion
    choices = completion.get("choices") or [completion]
    problems = [problem for choice in choices if (problem := _parse_choice(choice, parse))]
    completion["parsed"] = choices[0]["parsed"]
    if problems:
        error = ParseError(problems[0])
        error.result = completion
        raise error
    return completion


def _parse_choice(choice: Choice, parse: Parser) -> str | None:
    choice["parsed"] = None
    reason = choice["finish_reason"]
    if choice["stop_string"] is not None:
        return f"the JSON was cut short by the stop string {choice['stop_string']!r}"
    if reason in _CUT_SHORT:
        count = choice["usage"]["completion_tokens"]
        return f"the JSON was cut short after {count} tokens: {_CUT_SHORT[reason]}"
    if reason != "stop":  # It called a tool instead, or it failed.
        return None
    try:
        choice["parsed"] = parse(choice["text"])
    except ValueError as error:  # As from a class's own validator.
        return f"the answer cannot be parsed: {error}"
    return None

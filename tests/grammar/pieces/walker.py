"""Drives test-bin/grammar_walker, and judges what it writes with `json` and `jsonschema`."""

import json
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jsonschema
from referencing import Registry

SCHEMA, REGEX, EBNF = range(3)
JSON, QWEN_XML, GEMMA = range(3)


@dataclass
class Outcome:
    error: str | None = None
    walked: list[str] = field(default_factory=list)
    accepted: list[bool] = field(default_factory=list)
    stuck: int = 0


class Walker:
    def __init__(self, build_dir: Path) -> None:
        self.process: Any = subprocess.Popen(
            [build_dir / "test-bin/grammar_walker"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def ask(
        self,
        text: str,
        kind: int = SCHEMA,
        *,
        style: int = JSON,
        strict: bool = True,
        walks: int = 0,
        offers: Iterable[str] = (),
    ) -> Outcome:
        question = {"text": text, "kind": kind, "style": style, "strict": strict}
        question |= {"seed": 1, "walks": walks, "offers": list(offers)}
        self.process.stdin.write(json.dumps(question).encode() + b"\n")
        self.process.stdin.flush()
        outcome = Outcome(**json.loads(self.process.stdout.readline()))
        assert outcome.stuck == 0, f"a walk met a dead end in {text}"
        return outcome


def validator_for(schema: Any) -> Any:
    """Checks formats too. Its empty registry keeps it from fetching a remote `$ref`."""
    cls = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return cls(schema, registry=Registry(), format_checker=cls.FORMAT_CHECKER)


def is_valid(validator: Any, text: str) -> bool:
    """With formats checked and without, as under `not` or `oneOf` neither implies the other."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # No lone surrogates.
    except ValueError:
        return False
    return all(each.is_valid(value) for each in (validator, validator.evolve(format_checker=None)))

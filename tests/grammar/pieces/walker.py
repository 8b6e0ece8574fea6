"""Drives test-bin/grammar_walker, and judges what it writes with `json` and `jsonschema`."""

import json
import subprocess
from dataclasses import dataclass, field

import jsonschema
from referencing import Registry

SCHEMA, REGEX, EBNF = range(3)
JSON, QWEN_XML, GEMMA = range(3)


@dataclass
class Outcome:
    error: str | None = None
    walked: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    stuck: int = 0


class Walker:
    def __init__(self, build_dir):
        self.process = subprocess.Popen(
            [build_dir / "test-bin/grammar_walker"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()

    def ask(self, text, kind=SCHEMA, *, style=JSON, strict=True, walks=0, offers=(), seed=1):
        question = dict(text=text, kind=kind, style=style, strict=strict, walks=walks, seed=seed)
        self.process.stdin.write(json.dumps(question | {"offers": list(offers)}).encode() + b"\n")
        self.process.stdin.flush()
        outcome = Outcome(**json.loads(self.process.stdout.readline()))
        assert outcome.stuck == 0, f"a walk met a dead end in {text}"
        return outcome


def validator_for(schema):
    """Checks formats too. Its empty registry keeps it from fetching a remote `$ref`."""
    cls = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return cls(schema, registry=Registry(), format_checker=cls.FORMAT_CHECKER)


def is_valid(validator, text):
    """With formats checked and without, as under `not` or `oneOf` neither implies the other."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # No lone surrogates.
    except ValueError:
        return False
    return validator.is_valid(value) and validator.evolve(format_checker=None).is_valid(value)

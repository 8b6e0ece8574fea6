"""Runs Cistern's tokenizer beside a reference."""

import json
import subprocess

import pytest
from tokenizers import Tokenizer

from tests.scheduler.text.tokenizer.texts import generate_texts


@pytest.fixture
def ask(build_dir, tmp_path):
    """ask(file, requests) gives Cistern's answers; tokenizer_driver.cc describes them.

    `file` is the text of a tokenizer.json, or a model's folder or GGUF file.
    """

    def run(file, requests):
        is_json = isinstance(file, str)
        if is_json:
            (tmp_path / "tokenizer.json").write_text(file)
        result = subprocess.run(
            [build_dir / "test-bin" / "tokenizer_driver", tmp_path if is_json else file],
            input="".join(json.dumps(r, ensure_ascii=False) + "\n" for r in requests).encode(),
            capture_output=True,
        )
        assert result.returncode == 0, result.stderr
        answers = [json.loads(line) for line in result.stdout.splitlines()]
        assert len(answers) == len(requests)
        return answers

    return run


@pytest.fixture
def compare(ask):
    """compare(file, cases) checks the answer to each (request, expected answer)."""

    def run(file, cases):
        for (request, expected), answer in zip(cases, ask(file, [case[0] for case in cases])):
            same = answer == expected  # pytest would take minutes to compare long lists.
            assert same, f"{request!a:.600}\nours {answer!a:.600}\nthem {expected!a:.600}"

    return run


@pytest.fixture
def check(compare):
    """check(file, texts) compares the ids of each text, and what they decode to.

    Cistern reads the GGUF file `converted` in place of `file`, if there is one.
    """

    def run(file, texts=None, literal=False, may_skip=True, converted=None):
        reference = Tokenizer.from_str(file)
        reference.encode_special_tokens = literal
        cases = []
        for index, text in enumerate(texts or generate_texts(1, 150)):
            add, skip = index % 2 == 0, may_skip and index % 3 == 0
            ids = reference.encode(text, add_special_tokens=add).ids
            cases += [
                ({"encode": text, "add_special_tokens": add, "literal": literal}, ids),
                ({"decode": ids, "skip_special_tokens": skip}, reference.decode(ids, skip)),
            ]
        compare(converted or file, cases)

    return run

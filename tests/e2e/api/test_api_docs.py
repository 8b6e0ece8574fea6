"""Runs the examples in the pages about HTTP. The block after each shows what it prints: a `text`
block is all of that, and a `json` block is a part."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[3] / "docs"
PAGES = "".join(
    (DOCS / f"{name}.md").read_text() for name in ("api", "responses", "anthropic", "tools")
)
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGES, re.M | re.S)
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
EXAMPLES = [
    (language, code, *following)
    for (language, code), following in zip(BLOCKS, [*BLOCKS[1:], ("", "")])
    if language not in ("json", "text")
]


def assert_includes(actual, shown):
    if isinstance(shown, dict):
        for key, value in shown.items():
            assert_includes(actual[key], value)
    elif isinstance(shown, list):
        for item, value in zip(actual, shown, strict=True):
            assert_includes(item, value)
    else:
        assert actual == (pytest.approx(shown, abs=0.05) if isinstance(shown, float) else shown)


@pytest.mark.parametrize(
    ("language", "code", "shown_as", "shown"), EXAMPLES, ids=range(len(EXAMPLES))
)
def test_example(real_server, language, code, shown_as, shown):
    assert shown_as in ("json", "text"), "the page does not show what this example prints"
    code = code.replace("http://127.0.0.1:8000", real_server.http_url)
    output = subprocess.check_output([*INTERPRETERS[language], code], text=True)
    if shown_as == "json":
        assert_includes(json.loads(output), json.loads(shown))
    else:
        assert output.strip() == shown.strip()

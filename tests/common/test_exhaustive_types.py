"""A new activation type, weight format or KV format fails to compile until it is handled.

Real sources are compiled with the build's own flags, against copies of the three headers.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
HEADERS = {
    "DType": "common/dtype.h",
    "StorageFormat": "common/storage_format.h",
    "KvFormat": "common/kv_format.h",
}


def copy_headers(folder, *, add_values):
    (folder / "common").mkdir(exist_ok=True)
    for enum, header in HEADERS.items():
        text = (REPOSITORY / header).read_text()
        if add_values:
            text, count = re.subn(
                rf"(enum class {enum} [^}}]*?),?\s*}}", rf"\1, kNew{enum} }}", text
            )
            assert count == 1
        (folder / header).write_text(text)


def check_syntax(build_dir, source, headers):
    commands = json.loads((build_dir / "compile_commands.json").read_text())
    entry = next(entry for entry in commands if entry["file"].endswith(f"/{source}"))
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    return subprocess.run(
        [*command, "-fsyntax-only", "-iquote", headers],
        cwd=entry["directory"],
        env={**os.environ, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("source", "enums"),
    [
        ("common/model/memory/cpu_needs.cc", ["StorageFormat"]),
        ("scheduler/plan/arithmetic.cc", ["DType", "KvFormat"]),
    ],
)
def test_unhandled_value_fails_to_compile(build_dir, tmp_path, source, enums):
    copy_headers(tmp_path, add_values=False)
    control = check_syntax(build_dir, source, tmp_path)
    assert control.returncode == 0, control.stderr

    copy_headers(tmp_path, add_values=True)
    result = check_syntax(build_dir, source, tmp_path)
    assert result.returncode != 0
    for enum in enums:
        # The headers' own switches fail too, so look for an error in the source itself.
        error = rf"{re.escape(source)}:\d+:\d+: error: enumeration value 'kNew{enum}' not handled"
        assert re.search(error, result.stderr), result.stderr

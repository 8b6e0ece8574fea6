"""Includes point one way, as docs/architecture.md describes."""

import re
from pathlib import PurePosixPath

import pytest

from tests.conftest import REPOSITORY

# A folder may include itself and the rows below it, but not the other folders in its own row.
# A file belongs to the longest folder here that it is in.
SCHEDULER = [
    ["scheduler/cli"],
    ["scheduler/batch", "scheduler/bench"],
    ["scheduler/server"],
    ["scheduler/plan", "scheduler/client"],
    ["scheduler/api/grpc", "scheduler/api/http"],
    ["scheduler/api"],
    [f"scheduler/dialects/{each.name}" for each in (REPOSITORY / "scheduler/dialects").glob("*/")],
    ["scheduler/dialects"],
    ["scheduler/engine"],
    ["scheduler/core", "scheduler/text"],
    ["scheduler/hub", "scheduler/json"],
]
WORKER = [
    ["worker/service"],
    ["worker/runtime", "kernels/cpu", "kernels/cuda"],
    ["worker/model"],
    ["kernels"],
]
GRAMMAR = [["grammar"], ["grammar/pieces"]]
COMMON = [["common/rpc"], ["common/model"], ["common"]]

STACKS = [SCHEDULER + COMMON, WORKER + COMMON, GRAMMAR + COMMON]
FOLDERS = {folder for stack in STACKS for row in stack for folder in row}
SOURCE_SUFFIXES = {".h", ".cc", ".cuh", ".cu"}


def folder_of(path):
    return next((str(p) for p in PurePosixPath(path).parents if str(p) in FOLDERS), None)


def may_include(source, header):
    user, used = folder_of(source), folder_of(header)
    return user == used or any(
        user in row and any(used in lower for lower in stack[index + 1 :])
        for stack in STACKS
        for index, row in enumerate(stack)
    )


def wrong_includes(root):
    for top in ("common", "grammar", "kernels", "scheduler", "worker"):
        for file in sorted((root / top).rglob("*")):
            if file.suffix not in SOURCE_SUFFIXES:
                continue
            source = file.relative_to(root).as_posix()
            if folder_of(source) is None:
                yield f"{source} is in a folder that has no place in the order"
            for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.M):
                if (file.parent / header).is_file():
                    yield f"{source} includes {header}, which is not a path from the root"
                elif (root / header).is_file() and not may_include(source, header):
                    yield f"{source} includes {header}"


def test_every_include_points_down():
    assert all((REPOSITORY / folder).is_dir() for folder in FOLDERS)
    assert list(wrong_includes(REPOSITORY)) == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("scheduler/json/a.cc", "scheduler/engine/request/b.h"),
        ("scheduler/api/grpc/relay/a.cc", "scheduler/api/http/b.h"),
        ("scheduler/api/a.h", "scheduler/api/grpc/b.h"),
        ("scheduler/plan/a.cc", "worker/model/b.h"),
        ("kernels/cuda/a.cu", "scheduler/core/b.h"),
        ("scheduler/engine/a.cc", "grammar/b.h"),
        ("grammar/pieces/a.cc", "grammar/b.h"),
        ("common/a.h", "common/model/b.h"),
        ("scheduler/cli/a.cc", "tests/support/b.h"),
        ("scheduler/new/a.cc", "common/b.h"),
    ],
)
def test_an_include_that_points_the_wrong_way_is_found(tmp_path, source, header):
    for path, text in ((source, f'#include "{header}"\n'), (header, "")):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert any(fault.startswith(source) for fault in wrong_includes(tmp_path))

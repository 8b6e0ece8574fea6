"""Lints C++ files in groups, and prints those that must still be linted alone.

Most of clang-tidy's time goes to the headers, which a group parses once. The files are concatenated
rather than included, because some checks look only at the main file. This prints the files that fit
in no group, and those of a group with findings, so that each finding is shown at its own line.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.group_sources import group_sources

# An #undef makes readability-duplicate-include forget the includes before it.
BETWEEN_FILES = b"#undef CISTERN_NEXT_FILE\n"


def write_groups(database: Path, wanted: set[Path], folder: Path) -> dict[Path, list[Path]]:
    """Writes each group as a file, and a compilation database of them. Returns their members."""
    targets: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for entry in json.loads(database.read_text()):
        if (file := Path(entry["file"])) in wanted:
            command, output = entry["command"].rsplit(" -o ", 1)
            targets[command, output.split(".dir/")[0]].append(file)

    groups: dict[Path, list[Path]] = {}
    entries = []
    for (command, _), files in targets.items():
        for members in group_sources(files):
            joined = folder / f"{len(groups)}_{members[0].name}"
            joined.write_bytes(BETWEEN_FILES.join(file.read_bytes() for file in members))
            groups[joined] = members
            entries.append(
                {"directory": str(folder), "file": str(joined), "command": f'{command} "{joined}"'}
            )
    (folder / database.name).write_text(json.dumps(entries))
    return groups


def is_clean(joined: Path) -> bool:
    command = ["clang-tidy-22", "--quiet", "-p", str(joined.parent), str(joined)]
    clean = subprocess.run(command, capture_output=True).returncode == 0
    if not clean:
        print(f"{joined} has findings, so its files are linted one by one", file=sys.stderr)
    return clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", type=Path, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    wanted = {file.resolve() for file in arguments.files}
    folder = arguments.database.resolve().parent / "groups"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    groups = write_groups(arguments.database, wanted, folder)

    shared = [joined for joined, members in groups.items() if len(members) > 1]
    shared.sort(key=lambda joined: joined.stat().st_size, reverse=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = {joined for joined, ok in zip(shared, pool.map(is_clean, shared)) if ok}

    # Two targets may compile one file, with different flags. It must be clean in both.
    not_clean = [members for joined, members in groups.items() if joined not in clean]
    for file in sorted(wanted.difference(*groups.values()).union(*not_clean)):
        print(file)


if __name__ == "__main__":
    main()

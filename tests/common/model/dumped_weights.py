"""The values that Cistern reads from a model's files, through dump_weights_driver."""

import io
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass
class Dumped:
    values: NDArray[np.float32]  # A row for each output. A vector has one column.
    bytes_in_memory: int


def _run(
    build_dir: Path, model: Path, *flags: str, status: int
) -> subprocess.CompletedProcess[bytes]:
    driver = build_dir / "test-bin/dump_weights_driver"
    result = subprocess.run([driver, model, *flags], capture_output=True)
    assert result.returncode == status, result.stderr
    return result


def dump_weights(build_dir: Path, model: Path) -> dict[str, Dumped]:
    """Every tensor that the model uses, by its name in the table of weights."""
    output = io.BytesIO(_run(build_dir, model, status=0).stdout)
    parts: dict[str, dict[int, Dumped]] = defaultdict(dict)
    while line := output.readline():
        name, *numbers = line.decode().split("\t")
        first_row, rows, cols, size = map(int, numbers)
        values = np.frombuffer(output.read(4 * rows * cols), np.float32).reshape(rows, cols)
        parts[name][first_row] = Dumped(values, size)
    return {
        name: Dumped(
            np.concatenate([own[row].values for row in sorted(own)]),
            sum(part.bytes_in_memory for part in own.values()),
        )
        for name, own in parts.items()
    }


def expected_bytes(build_dir: Path, model: Path) -> dict[str, int]:
    """Each tensor's bytes in memory, as the settings alone give them."""
    sizes: dict[str, int] = defaultdict(int)
    for line in _run(build_dir, model, "--expected", status=0).stdout.decode().splitlines():
        name, *_, size = line.split("\t")
        sizes[name] += int(size)
    return sizes


def refusal_of(build_dir: Path, model: Path) -> str:
    """The one line with which the model is refused."""
    (line,) = _run(build_dir, model, status=1).stderr.decode().splitlines()
    return line

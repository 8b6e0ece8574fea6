"""Runs a `cistern` command to its end."""

import subprocess
from pathlib import Path
from typing import Any

from tests.e2e.choices import DEADLINE_SECONDS


def run_cistern(
    build_dir: Path, *arguments: object, status: int = 0, **options: Any
) -> "subprocess.CompletedProcess[str]":
    """Expects that exit status. `options` are for subprocess.run."""
    command = [str(word) for word in (build_dir / "bin" / "cistern", *arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options
    )
    assert result.returncode == status, result.stderr
    return result

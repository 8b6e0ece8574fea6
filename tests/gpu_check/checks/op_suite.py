"""The kernels' own tests, plainly and under compute-sanitizer."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.gpu_check.machine import OP_SUITE, Machine, output_of, toolkit_folders
from tests.gpu_check.results import Check, Figures, Outcome, Unavailable

# Some tests make a call fail on purpose. Every finding is printed, so that each can be told apart.
_SANITIZER_FLAGS = ["--report-api-errors", "no", "--print-limit", "0"]

# The two types share their code, and the tests' full sizes would take many minutes.
_SANITIZER_ENV = {"GTEST_FILTER": "-*CudaF16", "CISTERN_SMALL_TESTS": "1"}

# Racecheck finds these in cuBLAS's kernels on an H100, and crashes if told to leave those out.
_LIBRARY_RACE = re.compile(r"^=+ \w+: Race reported between \w+ access at (?!.*cistern)", re.M)


def run_ops(machine: Machine) -> Iterator[Check]:
    for program in OP_SUITE:
        yield _run(machine, program, [])


def run_sanitizer(tool: str, machine: Machine) -> Iterator[Check]:
    if machine.simulated:
        raise Unavailable("compute-sanitizer needs a real GPU")
    folders = [os.environ.get("PATH", ""), *(str(root / "bin") for root in toolkit_folders())]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if not sanitizer:
        raise Unavailable("compute-sanitizer is neither on the PATH nor in the CUDA toolkit")
    version = output_of(sanitizer, "--version").splitlines()[-1]
    wrapper = [sanitizer, "--tool", tool, *_SANITIZER_FLAGS]
    for program in OP_SUITE:
        check = _run(machine, program, wrapper)
        check.figures["compute-sanitizer"] = version
        yield check


def _run(machine: Machine, program: str, wrapper: Sequence[str]) -> Check:
    path = machine.build_dir / program
    results = machine.scratch / f"{path.name}.json"
    # A `.log` in the scratch folder reaches the report if the stage is stopped, and names the test.
    log = machine.scratch / f"{path.name}.log"
    with log.open("wb") as file:
        command = [*wrapper, path, f"--gtest_output=json:{results}"]
        env = machine.env() | (_SANITIZER_ENV if wrapper else {})
        done = subprocess.run(command, env=env, stdout=file, stderr=subprocess.STDOUT)
    output = log.read_text(errors="replace")
    log.unlink()
    if wrapper and "Device not supported" in output:
        raise Unavailable("compute-sanitizer does not support this device or sandbox")
    counts, skipped = _read_results(results)
    figures: Figures = {**counts}
    clean = done.returncode == 0 and results.exists()
    if wrapper:
        summaries = re.findall(r"^=+ \w+ SUMMARY: (.*)", output, re.M)
        figures["summary"] = "; ".join(summaries) or "none"
        figures["in libraries"] = in_libraries = len(_LIBRARY_RACE.findall(output))
        clean &= bool(summaries) and sum(int(each.split()[0]) for each in summaries) == in_libraries
    if clean and counts["passed"] == 0:
        return Check(path.name, Outcome.NOT_RUN, figures, "every test was skipped")
    if clean:
        return Check(path.name, Outcome.PASSED, figures, "\n".join(skipped))
    return Check(path.name, Outcome.FAILED, figures, _excerpt(output, done.returncode))


def _read_results(path: Path) -> tuple[dict[str, int], list[str]]:
    """GoogleTest's counts, and a line for each skipped test. A crash leaves no file."""
    suites = json.loads(path.read_text())["testsuites"] if path.exists() else []
    tests = [test for suite in suites for test in suite["testsuite"]]
    failed = sum("failures" in test for test in tests)
    skipped = [
        f"skipped {test['classname']}.{test['name']}"
        for test in tests
        if test["result"] != "COMPLETED" and "failures" not in test
    ]
    passed = len(tests) - failed - len(skipped)
    return {"passed": passed, "failed": failed, "skipped": len(skipped)}, skipped


def _excerpt(output: str, status: int) -> str:
    """The first fault is the cause, and the last lines list the tests."""
    passes = r"^\[ RUN      \] .*\n\[       OK \] .*|^\[-{10}\].*"
    lines = [line[:400] for line in re.sub(passes, "", output, flags=re.M).splitlines() if line]
    if len(lines) > 160:
        lines[120:-40] = ["..."]
    return "\n".join([*lines, f"exit status {status}"])

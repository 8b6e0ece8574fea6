"""Keeps gpu-check working between visits to a GPU. `./run gpu-check --simulate` runs all of it."""

import json
import os
import pkgutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.e2e.server import is_alive, wait_for
from tests.gpu_check import pack, stage_process
from tests.gpu_check.cases import Decode, Meter, Prefill
from tests.gpu_check.checks import op_suite, op_times
from tests.gpu_check.large_model import LLAMA_8B
from tests.gpu_check.load import Load, Stream
from tests.gpu_check.machine import OP_BENCH, OP_SUITE, Machine
from tests.gpu_check.report import Report, read_data
from tests.gpu_check.results import Check, Outcome, StageResult, Unavailable
from tests.gpu_check.stage_process import StageProcess
from tests.gpu_check.stages import STAGES, Stage

pytestmark = pytest.mark.long


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def run_archive(build_dir, folder, names, without):
    """Packs the stages, and runs them where the packages `without` cannot be imported."""
    if not (build_dir / "bin" / "cistern-worker-cuda").exists():
        pytest.skip("this build has no CUDA worker")
    archive = pack.pack(build_dir, names, [], folder)
    for package in without:
        (folder / f"{package}.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, archive, "--simulate"], cwd=folder, env=env, check=True)
    (report,) = (folder / "gpu-report-simulated").iterdir()
    return archive, report


def outcomes(report):
    return {name: stage["outcome"] for name, stage in read_data(report)["stages"].items()}


def test_archive_runs_stages_on_the_simulator_without_transformers(build_dir, tmp_path):
    names = ["sanitizer/memcheck", "reports/silence", "accuracy/bf16", "benchmark"]
    _, report = run_archive(build_dir, tmp_path, names, ("grpc", "safetensors", "transformers"))

    passing = ["reports/silence", "accuracy/bf16", "benchmark/cistern", "benchmark/pytorch"]
    assert outcomes(report) == {"sanitizer/memcheck": "not run", **dict.fromkeys(passing, "passed")}
    for words in ("**Simulated.**", "transformers cannot be imported", "Cistern's speed-up"):
        assert words in report.read_text()


def test_archive_of_op_times_has_no_server_and_needs_no_package(build_dir, tmp_path):
    archive, report = run_archive(build_dir, tmp_path, ["op-times"], ("numpy", "psutil", "torch"))
    assert outcomes(report) == {"op-times": "passed"}
    with zipfile.ZipFile(archive) as contents:
        assert [name for name in contents.namelist() if "bin/" in name] == [OP_BENCH]


def test_every_stage_names_a_function():
    for stage in STAGES:
        assert callable(pkgutil.resolve_name(f"tests.gpu_check.{stage.entry}"))


OURS, THEIRS = Stage("ours", "", ""), Stage("theirs", "", "", baseline_of="ours")


def report_after(folder, stage, checks, gpu="A100", build="1"):
    report = Report(folder, {"GPU": gpu}, build, False, [OURS, THEIRS])
    report.add(stage, StageResult(1, checks))
    return report


def test_report_adds_up_only_the_runs_of_one_setup(tmp_path):
    def verdict_after(gpu, stage, *outcomes):
        checks = [Check("check", outcome, note="a --> b\nc") for outcome in outcomes]
        return report_after(tmp_path, stage, checks, gpu).verdict([OURS, THEIRS]).split(":")[0]

    assert verdict_after("A100", THEIRS, Outcome.PASSED) == "incomplete"
    assert verdict_after("A100", OURS, Outcome.PASSED, Outcome.NOT_RUN) == "incomplete"
    assert verdict_after("A100", OURS, Outcome.FAILED, Outcome.NOT_RUN) == "failed"
    assert verdict_after("A100", OURS, Outcome.PASSED) == "passed"
    assert verdict_after("H100", OURS, Outcome.PASSED) == "incomplete"
    assert "A100" in (tmp_path / "previous.md").read_text()


def test_new_build_keeps_the_baseline_and_nothing_else(tmp_path):
    def comparison_after(build, stage, rate):
        checks = [Check("decode", Outcome.PASSED, {"tokens/s": rate})]
        return report_after(tmp_path, stage, checks, build=build).comparison()

    assert comparison_after("1", THEIRS, 40.0) == ""
    assert comparison_after("2", OURS, 50.0).endswith("| decode | 50 | 40 | 1.25 |")
    assert comparison_after("3", THEIRS, 40.0) == ""


def hang(machine):
    yield Check(str(subprocess.Popen(["sleep", "600"]).pid), Outcome.PASSED)
    time.sleep(600)


def test_stage_that_hangs_fails_says_where_and_leaves_no_process(tmp_path, monkeypatch):
    process = StageProcess(Stage("hang", "", "test_gpu_check:hang", programs=()), tmp_path / "log")
    checks = process.run(Machine(tmp_path, tmp_path, None), seconds=300)
    child = psutil.Process(int(next(checks).name))
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 300)
    monkeypatch.setattr(stage_process, "time", later)
    deadline, logs = checks
    assert deadline.outcome == Outcome.FAILED and "in _stage_main" in logs.note
    wait_for(lambda: not is_alive(child), "the stage's child to end", seconds=10)


def fake_bench(folder, ops, status=0):
    """On a GPU of 1 TB/s and 100 TFLOP/s."""
    rows = [("ceiling: bandwidth", 1000, 1e9, 0), ("ceiling: matmul", 1000, 0, 1e11), *ops]
    lines = (json.dumps(dict(zip(("op", "microseconds", "bytes", "flops"), row))) for row in rows)
    script(folder / OP_BENCH, "".join(f"echo '{line}'\n" for line in lines) + f"exit {status}")
    return Machine(folder, folder, None)


def test_op_is_held_to_its_slower_ceiling_and_outlives_a_later_crash(tmp_path):
    machine = fake_bench(
        tmp_path, [("reads", 10, 5e6, 1e8), ("multiplies", 10, 1e6, 8e8)], status=1
    )
    checks = op_times.run_op_times(machine)
    assert next(checks).figures == pytest.approx({"GB/s": 1000, "TFLOP/s": 100})
    for share, ceiling in ((50, "bandwidth"), (80, "matmul")):
        expected = {"microseconds": 10, "% of ceiling": share, "ceiling": ceiling}
        assert next(checks).figures == pytest.approx(expected)
    with pytest.raises(AssertionError, match="exited with 1"):
        next(checks)


def test_shares_of_the_ceilings_count_attention(tmp_path):
    meter = Meter(LLAMA_8B)
    meter.measure_ceilings(fake_bench(tmp_path, []))
    # The layers have 6.98 G weights and the head 0.525 G. A token has 128 KiB of KV.
    decode = meter.decode(Decode(64, 4000, 2), step_seconds=1, context=4000)
    assert decode["% of bandwidth"] == pytest.approx((15.01e9 + 64 * 4000 * 2**17) / 1e10, rel=1e-3)
    attention_flops = 32 * 4 * 4096 * 32_000**2 / 2
    prefill = meter.prefill(Prefill(1, 32_000), seconds=1)
    expected = (2 * 6.98e9 * 32_000 + attention_flops) / 1e12
    assert prefill["% of matmul rate"] == pytest.approx(expected, rel=1e-3)


RACE = "Error: Race reported between Read access at"


@pytest.mark.parametrize(
    ("says", "status", "outcome"),
    [
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, Outcome.PASSED),
        ("RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", 0, Outcome.FAILED),
        (f"{RACE} nvjet_sm90+0xaf0\n=== RACECHECK SUMMARY: 1 hazard", 0, Outcome.PASSED),
        (f"{RACE} nvjet_sm90+0xaf0\n=== RACECHECK SUMMARY: 2 hazards", 0, Outcome.FAILED),
        (f"{RACE} void cistern::F()+0xaf0\n=== RACECHECK SUMMARY: 1 hazard", 0, Outcome.FAILED),
        ("ERROR SUMMARY: 3 errors", 0, Outcome.FAILED),
        ("ERROR SUMMARY: 0 errors", 1, Outcome.FAILED),
        (
            "Error: Target application terminated before first instrumented API call",
            0,
            Outcome.FAILED,
        ),
        ("Error: Device not supported", 1, Outcome.NOT_RUN),
    ],
)
def test_sanitizer_passes_only_with_a_clean_summary(tmp_path, monkeypatch, says, status, outcome):
    results = json.dumps({"testsuites": [{"testsuite": [{"result": "COMPLETED"}]}]})
    for program in OP_SUITE:
        script(tmp_path / program, "")
        (tmp_path / f"{Path(program).name}.json").write_text(results)
    reply = f'echo "========= {says}"; [ "$1" = --version ] || exit {status}'
    script(tmp_path / "compute-sanitizer", reply)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    try:
        checks = op_suite.run_sanitizer("racecheck", Machine(tmp_path, tmp_path, "GPU-0"))
        assert {check.outcome for check in checks} == {outcome}
    except Unavailable:
        assert outcome == Outcome.NOT_RUN


@pytest.mark.parametrize(
    ("num_gpus", "visible", "both"),
    [(1, None, None), (3, None, "GPU-0,GPU-1"), (3, "2,0,1", "GPU-2,GPU-0"), (3, "1", None)],
)
def test_second_visible_gpu_is_used_only_on_request(tmp_path, monkeypatch, num_gpus, visible, both):
    script(tmp_path / "nvidia-smi", f'i=${{1#--id=}}; [ "$i" -lt {num_gpus} ] && echo "GPU-$i"')
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if not visible:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine = Machine.with_gpu(tmp_path, tmp_path)
    assert machine.env()["CUDA_VISIBLE_DEVICES"] == f"GPU-{(visible or '0')[0]}"
    if both:
        assert machine.env(both_gpus=True)["CUDA_VISIBLE_DEVICES"] == both
    else:
        with pytest.raises(Unavailable, match="only one GPU"):
            machine.env(both_gpus=True)


def test_decode_rate_counts_only_while_every_stream_runs():
    early = [(1.0, 1), (2.0, 1), (3.0, 1), (4.0, 1)]
    late = [(2.0, 1), (4.0, 2), (9.0, 1)]
    # From 2 to 4 seconds come 4 tokens, and the streams go from 1.5 tokens each to 3.5.
    assert Load([Stream(0, early), Stream(0, late)], client_cpu_share=0).decode() == (2, 2.5)

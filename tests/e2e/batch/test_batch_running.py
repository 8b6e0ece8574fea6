"""Memory, release, retries and the progress report."""

import fcntl
import os
import pty
import re
from contextlib import suppress

import psutil
import pytest

from tests.e2e.batch.jobs import answers, as_lines, feed, peak_bytes_until_exit, prompts
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.models import TinyModel
from tests.e2e.ports import reserve_port
from tests.e2e.remote_worker import RemoteWorker, write_token
from tests.e2e.server import KIB, MIB, proc_number, wait_for, workers_of

pytestmark = pytest.mark.long

FLAGS = ("--seed", 1, "--max-tokens", 12)


def peak_of(job, *flags, status=0):
    with job.started("--overwrite", *flags) as process:
        peak = peak_bytes_until_exit(process)
        assert process.returncode == status, process.stderr.read()
    return peak


def peak_of_short(job, rows, *flags):
    """For a job so short that `peak_of` could see only its start."""
    with job.piped(*flags) as process:
        feed(process, rows)
        job.wait_for_rows(len(rows))
        pids = [process.pid, *(each.pid for each in psutil.Process(process.pid).children())]
        peak = sum(proc_number(pid, "status", "VmHWM") for pid in pids) * KIB
        log = process.communicate(timeout=DEADLINE_SECONDS)[1]
        assert process.returncode == 0, log
    return peak


def test_a_hundred_thousand_rows_peak_where_a_thousand_do(job):
    few = peak_of_short(job, prompts(1000), "--max-tokens", 1)
    job.write(prompts(100_000))
    many = peak_of(job, "--max-tokens", 1)
    print(f"peaks: {few / MIB:.1f} and {many / MIB:.1f} MiB")
    assert many - few < 16 * MIB
    assert [row["custom_id"] for row in job.rows()] == [f"row-{i}" for i in range(100_000)]


def test_the_largest_rows_behind_a_slow_one_stay_under_the_budget(make_job):
    job = make_job("--memory", "250MiB")
    slow = {"prompt": "x", "max_tokens": 2000, "ignore_eos": True}
    wide = {"prompt": "x", "max_tokens": 1, "user": "u" * 4_000_000}
    too_long = {"prompt": "ab " * 1_300_000}
    job.write([slow, *[wide] * 10, too_long])
    with job.input.open("a") as file:
        file.writelines(["x" * MIB] * 200)
        file.write("\n" + as_lines(prompts(10)))
    peak = peak_of(job, status=3)
    print(f"peak: {peak / MIB:.1f} MiB")
    assert peak < 250 * MIB
    assert sum(row["error"] is None for row in job.rows()) == 21


def test_large_replies_from_a_server_are_not_held_in_memory(served_job):
    scored = {"prompt": "ab " * 500, "echo": True, "logprobs": 20, "max_tokens": 0}
    few = peak_of_short(served_job, [scored] * 2)
    served_job.write([{"prompt": "x", "max_tokens": 1000, "ignore_eos": True}, *[scored] * 120])
    many = peak_of(served_job)
    print(f"peaks: {few / MIB:.1f} and {many / MIB:.1f} MiB")
    assert served_job.output.stat().st_size > 32 * MIB
    assert many - few < 16 * MIB
    assert len({str(choices) for _, _, choices in answers(served_job.rows())[1:]}) == 1


def test_the_workers_hold_nothing_after_the_last_row_while_the_job_still_runs(
    make_job, build_dir, tiny_model_dir, tmp_path
):
    token = write_token(tmp_path)
    with RemoteWorker(build_dir, "--token-file", token) as worker:
        job = make_job("--workers", worker.address, "--worker-token-file", token)
        with job.piped() as process:
            num_fed = 0

            def holds_blocks():
                """Gives the job more rows whenever it has none left."""
                nonlocal num_fed
                if job.count_rows() == num_fed:
                    feed(process, [{"prompt": "x", "max_tokens": 300, "ignore_eos": True}] * 20)
                    num_fed += 20
                return worker.state().num_blocks_held

            wait_for(holds_blocks, "the worker to hold blocks")
            job.wait_for_rows(num_fed)
            worker.wait_until_empty()
            assert process.poll() is None
            log = process.communicate(timeout=DEADLINE_SECONDS)[1]
    assert process.returncode == 0
    assert log.endswith(b"The workers hold 0 sequences and 0 blocks.\n")


@pytest.fixture
def expected(make_job, tiny_server):
    reference = make_job(server=tiny_server, name="reference")
    reference.write(prompts(300))
    reference.run(*FLAGS)
    tiny_server.wait_until_idle()
    return answers(reference.rows())


@pytest.mark.parametrize("limit", [("--max-queued-requests", 2), ("--request-memory", "64KiB")])
def test_overload_is_retried(make_job, serve, expected, limit):
    server = serve(*limit)
    for job in (make_job(server=server), make_job(*limit)):
        job.write(prompts(300))
        job.run("--overwrite", *FLAGS)
        assert answers(job.rows()) == expected
    assert server.metrics()("requests_rejected_total") > 0
    server.wait_until_clean()


def test_a_killed_worker_is_only_a_pause(make_job, expected):
    job, rows = make_job("--max-num-seqs", 2), prompts(300)
    with job.piped(*FLAGS) as process:
        feed(process, rows[:250])
        job.wait_for_rows(1)
        workers_of(process.pid)[0].kill()
        log = process.communicate(as_lines(rows[250:]).encode(), DEADLINE_SECONDS)[1]
    assert process.returncode == 0
    assert b"the workers failed" in log
    assert answers(job.rows()) == expected


def test_it_waits_for_a_sleeping_server(make_job, serve, expected):
    server = serve()
    job = make_job(server=server)
    job.write(prompts(300))
    assert server.post("/sleep").status == 200
    assert "the server is asleep" in job.run(*FLAGS, "--retry-timeout", 0.1, status=1)
    assert job.rows() == []
    with job.started(*FLAGS) as process:
        assert any(b"Retrying: the server is asleep" in line for line in process.stderr)
        assert server.post("/wake_up").status == 200
        assert process.wait(DEADLINE_SECONDS) == 0
    assert answers(job.rows()) == expected


@pytest.mark.parametrize("same_model", [True, False])
def test_a_server_that_is_killed_and_replaced(make_job, serve, expected, same_model):
    port = reserve_port()
    server = serve("--max-num-seqs", 1, "--grpc-port", port)
    job = make_job(server=server)
    with job.piped(*FLAGS) as process:
        feed(process, prompts(250))
        job.wait_for_rows(1)
        server.expected_exit = -9
        server.process.kill()
        server.process.wait()
        feed(process, prompts(300)[250:])
        serve("--grpc-port", port, model=TinyModel(seed=0 if same_model else 1))
        log = process.communicate(timeout=DEADLINE_SECONDS)[1]
    assert process.returncode == (0 if same_model else 1)
    assert same_model or b"another model" in log
    rows = answers(job.rows())
    assert rows == (expected if same_model else expected[: len(rows)])


def test_it_gives_up_on_a_frozen_server(make_job, serve):
    server = serve()
    job = make_job("--retry-timeout", 1, server=server)
    job.write(prompts(1))
    with server.frozen(), job.started() as process:
        server.wait_for_requests(1)
        with server.unresponsive():
            assert process.wait(DEADLINE_SECONDS) == 1
        assert b"the server does not answer" in process.stderr.read()


def test_no_server_is_an_error_at_once(make_job, serve):
    server = serve("--grpc-port", reserve_port())
    server.stop()
    job = make_job(server=server)
    job.write(prompts(1))
    assert "no gRPC server answers" in job.run(status=1)


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(make_job):
    job = make_job("--max-num-seqs", 1)
    job.write(prompts(300, ignore_eos=True))
    log = job.run()
    assert "0/300 rows\n" in log
    assert "\x1b" not in log

    screen, terminal = pty.openpty()
    shown = b""
    with job.started("--overwrite", stderr=terminal) as process, suppress(OSError):
        os.close(terminal)
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    process.wait()
    assert re.search(rb"\r\[=* *\] \d+/300 rows, [\d.]+ rows/s, [\w.]+ left", shown)
    assert b"Done: 300 rows" in shown


def test_a_full_stderr_pipe_does_not_hold_up_the_job(served_job):
    served_job.write(prompts(3))
    unread, full = os.pipe()
    os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
    with open(unread), open(full), served_job.started(stderr=full) as process:
        assert process.wait(DEADLINE_SECONDS) == 0
    assert len(served_job.rows()) == 3

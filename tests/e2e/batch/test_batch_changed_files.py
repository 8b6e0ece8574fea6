"""Whatever happens to its files while it runs, a job says that it is done only if it is."""

import dataclasses
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.e2e.batch.jobs import answers, as_lines, feed, prompts, uninterrupted
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.remote_worker import RemoteWorker, write_token
from tests.e2e.server import wait_for

FLAGS = ("--seed", 1, "--max-tokens", 2)
ROWS = prompts(6)


def finish(process):
    """The exit status and stderr. It closes stdin first."""
    log = process.communicate(timeout=DEADLINE_SECONDS)[1].decode()
    assert ("Done" in log) == (process.returncode == 0), log
    return process.returncode, log


@contextmanager
def half_done(job, *flags, **options):
    """A job that has written three rows, and waits for more on stdin."""
    job.write(ROWS)
    with job.piped(*FLAGS, *flags, **options) as process:
        feed(process, ROWS[:3])
        job.wait_for_rows(3)
        yield process


def save_by_rename(path, content):
    path.with_name("saved").write_bytes(content)
    path.with_name("saved").rename(path)


def change_in_place(path, old, new):
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(old))
        file.write(new)


def write_over(path, text):
    """Does not empty the file first, which a job that looked just then would take for a cut."""
    with path.open("r+") as file:
        file.write(text)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


OUTPUT_CHANGES = {
    "removed": (os.unlink, "removed"),
    "renamed": (lambda path: path.rename(path.with_name("elsewhere")), "renamed"),
    "emptied": (lambda path: os.truncate(path, 0), "cut short"),
    "cut in a row": (lambda path: os.truncate(path, path.stat().st_size - 50), "cut short"),
    "saved by rename": (lambda path: save_by_rename(path, path.read_bytes()), "replaced"),
    "appended to": (lambda path: append(path, "\n"), "another program"),
    "changed in place": (lambda path: change_in_place(path, b"tiny", b"huge"), "another program"),
}


@pytest.mark.parametrize("rest", [ROWS[3:], []], ids=["midway", "after the last row"])
@pytest.mark.parametrize("change", OUTPUT_CHANGES)
def test_a_change_to_the_output_fails_the_job_and_it_resumes(served_job, change, rest):
    apply, cause = OUTPUT_CHANGES[change]
    with half_done(served_job) as process:
        apply(served_job.output)
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), as_lines(rest).encode())
        status, log = finish(process)
    assert status == 1
    assert cause in log
    served_job.run(*FLAGS)
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


@pytest.mark.parametrize("change", ["removed", "emptied"])
def test_so_does_a_change_to_the_file_that_stdout_goes_to(served_job, change):
    apply, cause = OUTPUT_CHANGES[change]
    with (
        served_job.output.open("wb") as file,
        dataclasses.replace(served_job, input="-", output="-").started(
            stdin=subprocess.PIPE, stdout=file
        ) as process,
    ):
        feed(process, ROWS)
        served_job.wait_for_rows(len(ROWS))
        apply(served_job.output)
        status, log = finish(process)
    assert status == 1
    assert cause in log


def test_touching_reading_and_copying_the_output_change_nothing(served_job):
    with half_done(served_job) as process:
        served_job.output.touch()
        served_job.output.chmod(0o600)
        os.link(served_job.output, served_job.output.with_name("link"))
        shutil.copy(served_job.output, served_job.output.with_name("copy"))
        feed(process, ROWS[3:])
        assert finish(process)[0] == 0
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


@pytest.mark.parametrize(
    ("change", "status"), [(os.utime, 0), (OUTPUT_CHANGES["changed in place"][0], 1)]
)
def test_while_the_model_loads_the_output_may_be_touched_but_not_changed(
    make_job, served_job, build_dir, tmp_path, change, status
):
    served_job.write(ROWS[:3])
    served_job.run(*FLAGS)
    served_job.write(ROWS)
    token = write_token(tmp_path)
    with RemoteWorker(build_dir, "--token-file", token) as worker:
        worker.process.send_signal(signal.SIGSTOP)
        job = make_job("--workers", worker.address, "--worker-token-file", token)
        with job.started(*FLAGS) as process:
            wait_for(psutil.Process(process.pid).net_connections, "it to call the worker")
            change(job.output)
            worker.process.send_signal(signal.SIGCONT)
            assert finish(process)[0] == status


def test_stderr_is_never_the_output(served_job):
    served_job.write(ROWS)
    with served_job.output.open("ab") as file, served_job.started(stderr=file) as process:
        assert process.wait(DEADLINE_SECONDS) == 1
    assert "is stderr as well" in served_job.output.read_text()


@pytest.fixture
def run_while(served_job, tiny_server):
    """run_while(change) makes the change once the job has begun and before it has any answer."""

    def run(change):
        with ExitStack() as stack:
            with tiny_server.frozen():
                process = stack.enter_context(served_job.started(*FLAGS, bufsize=0))
                assert any(b"Running" in line for line in process.stderr)
                change(served_job.input)
            return finish(process)

    return run


INPUT_CHANGES = {
    "emptied": (lambda path: os.truncate(path, 0), "cut short"),
    "cut in a row": (lambda path: os.truncate(path, path.stat().st_size - 20), "cut short"),
    "changed in place": (lambda path: change_in_place(path, b"prompt 5", b"prompt X"), "changed"),
    "written again": (lambda path: write_over(path, as_lines([*ROWS[::-1], *ROWS])), "changed"),
    "saved by rename": (
        lambda path: save_by_rename(path, path.read_bytes().replace(b"5", b"X")),
        "changed",
    ),
}


@pytest.mark.parametrize("change", INPUT_CHANGES)
def test_a_change_to_the_input_fails_the_job_and_it_resumes(served_job, run_while, change):
    apply, cause = INPUT_CHANGES[change]
    served_job.write(ROWS)
    status, log = run_while(apply)
    assert status == 1
    assert f"{served_job.input}: the input was {cause}" in log
    served_job.write(ROWS)
    served_job.run(*FLAGS)
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


def test_a_cut_in_a_part_that_is_not_read_yet_makes_no_error_row(served_job, run_while):
    rows = prompts(24, user="u" * 500_000)
    served_job.write(rows)
    assert run_while(lambda path: os.truncate(path, 10_200_000))[0] == 1
    served_job.write(rows)
    served_job.run(*FLAGS)
    assert len(served_job.rows()) == len(rows)


HARMLESS = {
    "removed": os.unlink,
    "moved": lambda path: path.rename(path.with_name("elsewhere")),
    "touched": os.utime,
    "saved unchanged": lambda path: save_by_rename(path, path.read_bytes()),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_an_input_whose_rows_stay_the_same_is_finished(served_job, run_while, change):
    served_job.write(ROWS)
    assert run_while(HARMLESS[change])[0] == 0
    assert len(served_job.rows()) == len(ROWS)


def test_rows_that_are_appended_after_the_last_was_read_are_run(served_job, tiny_server):
    served_job.write(ROWS[:3])
    tiny_server.wait_until_idle()
    with ExitStack() as stack:
        with tiny_server.frozen():
            process = stack.enter_context(served_job.started(*FLAGS))
            tiny_server.wait_for_requests(3)
            append(served_job.input, as_lines(ROWS[3:]))
        assert finish(process)[0] == 0
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


def test_a_row_that_a_pipe_tore_is_run_again_once_it_is_whole(served_job):
    torn = as_lines(ROWS[:3])[:-20]
    dataclasses.replace(served_job, input="-").run(*FLAGS, input=torn, status=3)
    served_job.write(ROWS)
    assert "Resuming after row 2" in served_job.run(*FLAGS)
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


@pytest.fixture
def faulty(build_dir, served_job):
    """faulty(fault) is an environment in which the output has that fault. See faulty_file.cc."""
    library = build_dir / "test-bin" / "libfaulty_file.so"
    assert library.exists(), "the target faulty_file was not built"
    variables = {"LD_PRELOAD": str(library), "FAULTY_FILE": str(served_job.output)}
    return lambda fault: {**os.environ, **variables, "FAULT": fault}


def test_a_job_that_is_stopped_while_loading_leaves_the_next_jobs_output(
    make_job, served_job, faulty, tmp_path
):
    served_job.write(ROWS)
    with ExitStack() as stack:
        silent_worker = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        silent_worker.settimeout(DEADLINE_SECONDS)
        address = f"127.0.0.1:{silent_worker.getsockname()[1]}"
        loading = make_job("--workers", address, "--worker-token-file", write_token(tmp_path))
        first = stack.enter_context(loading.started())
        stack.enter_context(silent_worker.accept()[0])
        second = stack.enter_context(served_job.started(env=faulty("stop_at_lock")))
        wait_for(lambda: psutil.Process(second.pid).status() == "stopped", "it to reach the lock")
        first.terminate()
        assert finish(first)[0] == 1
        second.send_signal(signal.SIGCONT)
        assert finish(second)[0] == 0
    assert len(served_job.rows()) == len(ROWS)


def test_two_jobs_without_locks_leave_one_whole_output(served_job, faulty):
    with half_done(served_job, env=faulty("no_locks")) as first:
        served_job.run(*FLAGS, env=faulty("no_locks"))
        whole = served_job.output.read_bytes()
        with suppress(BrokenPipeError):
            os.write(first.stdin.fileno(), as_lines(ROWS[3:4]).encode())
        status, log = finish(first)
    assert status == 1
    assert "another program" in log
    assert served_job.output.read_bytes() == whole


def test_a_cut_between_the_check_and_the_write_leaves_it_resumable(served_job, faulty):
    served_job.write(ROWS[:3])
    served_job.run(*FLAGS)
    served_job.write(ROWS)
    assert "cut short" in served_job.run(*FLAGS, env=faulty("cut_at_write"), status=1)
    served_job.run(*FLAGS)
    assert answers(served_job.rows()) == uninterrupted(served_job, *FLAGS)


@pytest.mark.parametrize(("fault", "cause"), [("sync", "Input/output"), ("close", "quota")])
def test_rows_that_may_not_be_on_disk_fail_the_job_and_are_dropped(
    served_job, faulty, fault, cause
):
    served_job.write(ROWS[:3])
    served_job.run(*FLAGS)
    safe = served_job.output.read_bytes()
    served_job.write(ROWS)
    assert cause in served_job.run(*FLAGS, env=faulty(fault), status=1)
    assert served_job.output.read_bytes() == safe

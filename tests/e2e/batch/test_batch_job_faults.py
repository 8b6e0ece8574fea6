"""A fault of the command or of the server stops the job, and leaves no error rows behind."""

import dataclasses
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.e2e.batch.jobs import as_lines, feed, prompts
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.models import TinyModel
from tests.e2e.ports import reserve_port
from tests.e2e.remote_worker import RemoteWorker, write_token
from tests.e2e.server import wait_for

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
POISON = 300
GOOD, BAD = {"prompt": [POISON + 1]}, {"prompt": [POISON]}


def test_rows_that_name_another_model_stop_it_at_the_first(either_job):
    either_job.write(prompts(5, model="gpt-4o-mini"))
    log = either_job.run(status=1)
    assert 'line 1 names the model "gpt-4o-mini"' in log
    assert "--served-model-name" in log
    assert either_job.rows() == []


def test_so_does_a_name_that_worked_before_it_was_resumed(job, served_job):
    job = dataclasses.replace(job, where=["other" if w == "tiny" else w for w in job.where])
    job.write(prompts(2, model="other"))
    job.run()
    job.write(prompts(4, model="other"))
    assert "line 3 names the model" in served_job.run(status=1)
    assert "Resuming after row 2" in job.run()


def test_a_chat_with_no_template_stops_it_unless_a_row_has_succeeded(make_job, tmp_path):
    model = TinyModel().write(tmp_path / "base")
    config = json.loads((model / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    job = make_job(model=model)
    job.write([CHAT] * 3)
    assert "--chat-template" in job.run(status=1)
    assert job.rows() == []
    job.run("--chat-template", "{{ messages[0].content }}")
    assert len(job.rows()) == 3
    job.write([{"prompt": "a"}, CHAT, {"prompt": "b"}])
    job.run("--overwrite", status=3)
    assert [row["response"]["status_code"] for row in job.rows()] == [200, 400, 200]


def test_a_constraint_with_no_memory_for_grammars_stops_it(job):
    job.write([{"prompt": "a"}, {"prompt": "b", "regex": "c"}])
    assert "line 2: regex: needs a grammar" in job.run("--grammar-memory", 0, status=1)
    assert "Resuming after row 1" in job.run()
    assert job.rows()[1]["response"]["body"]["choices"][0]["text"] == "c"


@pytest.fixture
def poisoned_job(make_job, serve, tmp_path):
    """Its model gives BAD a server error."""
    weights = TinyModel().weights()
    weights["model.embed_tokens.weight"][POISON] = np.nan
    server = serve(model=TinyModel().write(tmp_path / "poisoned", weights))
    return make_job(server=server)


def statuses(job):
    return [row["response"]["status_code"] for row in job.rows()]


@pytest.mark.parametrize("num_blank_lines", [0, 2_000_000], ids=["at once", "slow to read"])
def test_a_few_server_errors_are_error_rows_and_many_stop_it(poisoned_job, num_blank_lines):
    first, rest = as_lines([BAD, BAD, GOOD, BAD]), as_lines([BAD] * 29)
    poisoned_job.input.write_text(first + "\n" * num_blank_lines + rest)
    log = poisoned_job.run("--max-tokens", 1, status=1)
    assert "starting at line 4: the model's logits" in log
    assert statuses(poisoned_job) == [500, 500, 200]


def test_a_server_error_is_written_if_no_later_row_can_come_first(poisoned_job):
    # No two of these fit in the job's window.
    poisoned_job.write({"custom_id": letter * 3_500_000, **BAD} for letter in "ab")
    poisoned_job.run("--max-tokens", 1, status=3)
    assert statuses(poisoned_job) == [500, 500]

    poisoned_job.output.unlink()
    with poisoned_job.piped() as process:
        feed(process, [BAD])
        poisoned_job.wait_for_rows(1)
    assert statuses(poisoned_job) == [500]


def test_an_output_of_only_error_rows_is_run_again(make_job, served_job):
    cramped = make_job("--max-model-len", 16)
    cramped.write(prompts(3, max_tokens=20))
    cramped.run(status=3)
    assert "Starting again" in served_job.run()
    assert [row["error"] for row in served_job.rows()] == [None] * 3


def test_output_is_not_resumed_in_another_input_format(served_job):
    served_job.input.write_text('{"prompt":"a"}\n')
    served_job.run()
    served_job.input.write_text('{"prompt":"a"}\n{"prompt":"b"}\n')
    assert "--input-format" in served_job.run("--input-format", "text", status=1)


@pytest.fixture(scope="module")
def retouched_model(tmp_path_factory):
    """The tiny model but for ten rows of one tensor, which a sample of it misses."""
    weights = TinyModel().weights()
    weights["model.embed_tokens.weight"][100:110] *= -1
    return TinyModel().write(tmp_path_factory.mktemp("retouched"), weights)


def test_a_resume_with_a_few_changed_weights_is_refused(
    make_job, served_job, serve, retouched_model
):
    served_job.write(prompts(2))
    served_job.run()
    made = served_job.output.read_bytes()
    for job in (make_job(model=retouched_model), make_job(server=serve(model=retouched_model))):
        for num_rows in (2, 4):
            job.write(prompts(num_rows))
            assert "another model" in job.run(status=1)
            assert job.output.read_bytes() == made


@pytest.mark.parametrize(
    "cause", ["another model", "--served-model-name", "context has shrunk", "key"]
)
def test_a_server_that_comes_back_different_stops_it(
    make_job, serve, tiny_model_dir, retouched_model, tmp_path, cause
):
    (keys := tmp_path / "keys").write_text("only-for-tests-0123456789\n")
    name = ("--served-model-name", "tiny")
    flags = {
        "another model": name,
        "--served-model-name": (),
        "context has shrunk": (*name, "--max-model-len", 16),
        "key": (*name, "--api-key-file", keys),
    }[cause]
    port = reserve_port()
    server = serve(*name, "--grpc-port", port)
    job = make_job(server=server)
    rows = prompts(4, model="tiny", max_tokens=20)
    with job.piped() as process:
        feed(process, rows[:2])
        job.wait_for_rows(2)
        server.stop()
        model = retouched_model if cause == "another model" else tiny_model_dir
        serve(*flags, "--grpc-port", port, model=model)
        log = process.communicate(as_lines(rows[2:]).encode(), DEADLINE_SECONDS)[1].decode()
    assert process.returncode == 1
    assert cause in log
    assert len(job.rows()) == 2


def test_it_waits_for_a_server_that_is_loading_its_model(make_job, serve, build_dir, tmp_path):
    port = reserve_port()
    job = make_job(server=SimpleNamespace(grpc_address=f"127.0.0.1:{port}"))
    job.write(prompts(2))
    token = write_token(tmp_path)
    with ThreadPoolExecutor() as threads, RemoteWorker(build_dir, "--token-file", token) as worker:
        worker.process.send_signal(signal.SIGSTOP)
        flags = ("--workers", worker.address, "--worker-token-file", token, "--grpc-port", port)
        starting = threads.submit(serve, *flags)
        wait_for(
            lambda: "server is starting" in job.run("--retry-timeout", 0, status=1), "the port"
        )
        with job.started() as process:
            wait_for(psutil.Process(process.pid).net_connections, "it to connect")
            worker.process.send_signal(signal.SIGCONT)
            assert process.wait(DEADLINE_SECONDS) == 0
        job.write(prompts(3))
        assert "Resuming after row 2" in job.run()
        starting.result().stop()

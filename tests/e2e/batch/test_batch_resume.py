"""A job that is cut short loses nothing, and no output is ever replaced unasked."""

import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.e2e.batch.jobs import answers, as_lines, feed, prompts, uninterrupted
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.models import TinyModel
from tests.e2e.server import is_alive, wait_for


def printed_seed(log):
    return log.split("with --seed ")[1].split(".")[0]


def test_twenty_kills_at_random_moments_change_nothing(make_job):
    job, lengths, num_kills = make_job("--max-num-seqs", 8), random.Random(1), 20
    rows = [row | {"max_tokens": lengths.randint(1, 40), "logprobs": 5} for row in prompts(1500)]
    job.write(rows)
    done = []
    for kill in range(num_kills):
        with job.piped("--seed", 9) as process:
            feed(process, rows[: 70 * (kill + 1)])
            if kill % 4:  # The others come during start-up, or while it checks the earlier rows.
                job.wait_for_rows(done[-1] + 1)
            time.sleep(lengths.uniform(0, 0.08))
            workers = psutil.Process(process.pid).children()
            process.kill()
            assert process.wait() == -signal.SIGKILL
        wait_for(lambda left=workers: not any(map(is_alive, left)), "the workers to exit")
        done.append(job.count_rows())
    assert done == sorted(done)
    assert len(set(done)) >= 15

    job.run("--seed", 9)
    assert [row["custom_id"] for row in job.rows()] == [row["custom_id"] for row in rows]
    assert answers(job.rows()) == uninterrupted(job, "--seed", 9)


def test_output_that_is_cut_at_any_point_resumes_with_the_same_random_seed(served_job):
    served_job.write(prompts(4))
    served_job.run()
    whole, expected = served_job.output.read_bytes(), answers(served_job.rows())
    first, second = (whole.index(b"\n", start) + 1 for start in (0, whole.index(b"\n") + 1))
    cuts = [first - 1, first, first + 1, first + 30, second - 2, len(whole) - 2, len(whole) - 1]
    for left in [*(whole[:cut] for cut in cuts), whole[:second] + bytes(5000)]:
        served_job.output.write_bytes(left)
        served_job.run()
        assert served_job.output.read_bytes().startswith(whole[:first])
        assert answers(served_job.rows()) == expected
    for left in (whole[:3], whole[: first - 2], bytes(100)):
        served_job.output.write_bytes(left)
        served_job.run()
        assert len(served_job.rows()) == 4


def test_appended_rows_are_run_and_their_ids_checked_against_the_earlier(either_job):
    either_job.write(prompts(3))
    seed = printed_seed(either_job.run())
    before = either_job.output.read_bytes()
    assert "Done: 3 rows" in either_job.run()
    assert either_job.output.read_bytes() == before

    either_job.write(prompts(5) + prompts(1))
    assert "Resuming after row 3" in either_job.run(status=3)
    assert either_job.output.read_bytes().startswith(before)
    assert either_job.rows()[5]["error"]["code"] == "duplicate_custom_id"
    reference = dataclasses.replace(either_job, output=either_job.output.with_name("reference"))
    reference.run("--seed", seed, status=3)
    assert answers(either_job.rows()) == answers(reference.rows())


def test_a_job_resumes_in_another_place(make_job, tiny_server, tiny_model_dir, tmp_path):
    job = make_job(model=shutil.copytree(tiny_model_dir, tmp_path / "moved"))
    job.write(prompts(2))
    job.run("--seed", 1)
    # As `jq -c` or an editor on Windows might leave it.
    job.output.write_text("".join(json.dumps(row, sort_keys=True) + "\r\n" for row in job.rows()))
    job.write(prompts(4))
    make_job(server=tiny_server).run()
    assert answers(job.rows()) == uninterrupted(job, "--seed", 1)


def test_it_refuses_the_output_of_anything_else_until_told_to_overwrite(make_job, tmp_path):
    job, rows = make_job(), prompts(3)
    job.write(rows)
    job.run("--seed", 1)
    made = job.output.read_bytes()
    first, second, third = made.splitlines(keepends=True)

    def refuses(cause, *flags, job=job, rows=rows, output=made):
        job.write(rows)
        job.output.write_bytes(output)
        message = job.run(*flags, status=1)
        assert cause in message
        assert "--overwrite" in message
        assert job.output.read_bytes() == output

    refuses("does not answer line 2", rows=[rows[0], rows[1] | {"prompt": "prompt  1"}, rows[2]])
    refuses("does not answer line 1", rows=rows[::-1])
    refuses("more rows than", rows=rows[:2])
    refuses("other defaults", "--max-tokens", 3)
    refuses("other defaults", "--temperature", 0)
    refuses("--seed 1", "--seed", 2)
    refuses("another model", job=make_job(model=TinyModel(seed=1).write(tmp_path / "tuned")))
    cooler = TinyModel(generation_config={"temperature": 0.5}).write(tmp_path / "cooler")
    refuses("another model", job=make_job(model=cooler))
    refuses("--quantization", "--quantization", "int8")
    refuses("chat template", "--chat-template", "{{ messages }}")
    refuses("damaged at line 2", output=first + second[:99] + b"\n" + third)
    refuses("damaged at line 4", output=made + b'{"note": "mine"}\n')
    refuses("damaged at line 4", output=made + b"# note\n")
    refuses("is not the output", output=bytes(4096) + b"precious")
    refuses("does not answer line 2", output=first + third)
    for foreign in (b"my thesis", b"notes\nmore\n", b'{"id": "batch_req_abc", "error": null}'):
        refuses("is not the output", output=foreign)

    job.run("--overwrite")
    assert len(job.rows()) == 3


def test_an_edited_row_is_refused_unless_it_is_a_failed_item_before_a_matching_row(served_job):
    good, other = prompts(2)
    bad, worse, mended = {"prompt": 1}, {"prompt": 2}, {"prompt": "3"}
    served_job.write([good, bad, other, bad, worse])
    served_job.run(status=3)
    made = served_job.output.read_bytes()
    for text, status in [
        (json.dumps([good, mended, other, bad, worse]), 3),
        (as_lines([good, mended, other, bad, worse]), 1),
        (json.dumps([mended, bad, other, bad, worse]), 1),
        (json.dumps([good, bad, other, worse, mended]), 1),  # An item has been removed.
    ]:
        served_job.input.write_text(text)
        assert ("edited" if status == 3 else "another input") in served_job.run(status=status)
        assert served_job.output.read_bytes() == made


def test_overwrite_loses_nothing_if_the_model_cannot_start(make_job):
    job = make_job("--memory", "1MiB")
    job.write(prompts(1))
    job.run(status=1)
    assert not job.output.exists()
    job.output.write_text("earlier\n")
    assert "--memory" in job.run("--overwrite", status=1)
    assert job.output.read_text() == "earlier\n"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(job, link):
    job.write(prompts(2))
    if link:
        link(job.input, job.output)
    else:
        job = dataclasses.replace(job, output=job.input)
    assert "is the input as well" in job.run("--overwrite", status=1)
    assert job.input.read_text() == as_lines(prompts(2))


def test_two_jobs_cannot_share_an_output(served_job):
    served_job.write(prompts(2))
    with served_job.piped() as process:
        feed(process, prompts(1))
        served_job.wait_for_rows(1)
        assert "another job is writing" in served_job.run("--overwrite", status=1)


def test_a_file_that_can_grow_no_more_keeps_whole_rows_and_resumes(either_job):
    either_job.write(prompts(100))
    assert "File too large" in either_job.run("--seed", 1, status=1, limit="--fsize=20000")
    assert 0 < len(either_job.rows()) < 100
    either_job.run("--seed", 1)
    assert answers(either_job.rows()) == uninterrupted(either_job, "--seed", 1)


def test_a_full_disk_keeps_whole_rows_and_resumes(job, tmp_path):
    private = ["unshare", "--mount", "--map-root-user", "sh", "-ec"]
    mount = 'mount -t tmpfs -o size=16k tmpfs "$0"'
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run([*private, mount, disk], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system in a namespace")
    job.write(prompts(100))
    script = f'{mount}; "$@" || echo "exit $?"; cp "$0/out" "{job.output}"'
    command = dataclasses.replace(job, output=disk / "out").command("--seed", 1)
    result = subprocess.run([*private, script, disk, *command], capture_output=True, text=True)
    assert result.stdout == "exit 1\n"
    assert "No space left" in result.stderr
    assert 0 < len(job.rows()) < 100
    job.run("--seed", 1)
    assert answers(job.rows()) == uninterrupted(job, "--seed", 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(either_job, tiny_server, stop):
    either_job.write(prompts(3) + [{"prompt": "x", "max_tokens": 2000, "ignore_eos": True}] * 500)
    with either_job.started("--overwrite", start_new_session=True) as process:
        either_job.wait_for_rows(3)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, stop)
        assert process.wait(DEADLINE_SECONDS) == 1
        assert b"run the same command again without --overwrite" in process.stderr.read()
    assert not any(map(is_alive, workers))
    assert {row["error"] for row in either_job.rows()} == {None}
    tiny_server.wait_until_idle()


def test_a_signal_stops_it_while_nobody_reads_its_output(served_job):
    served_job.write(prompts(2000, max_tokens=1))
    with dataclasses.replace(served_job, output="-").started(stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_SECONDS) == 1


def test_closed_standard_streams_do_not_end_up_in_the_output(served_job):
    served_job.write(prompts(2))
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *served_job.command()], check=True)
    assert len(served_job.rows()) == 2


def test_a_closed_pipe_ends_it(served_job):
    served_job.write(prompts(2000, max_tokens=1))
    with dataclasses.replace(served_job, output="-").started(stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(DEADLINE_SECONDS) == 1
        assert b"cannot write to stdout: Broken pipe" in process.stderr.read()

"""What a row may be, and what is written for it."""

import json
import subprocess

import pytest

from tests.e2e.batch.jobs import answers, as_lines, prompts
from tests.e2e.choices import DEADLINE_SECONDS

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hello"}]


def test_mixed_rows_get_the_replies_of_the_http_api(either_job, tiny_server):
    requests = [
        (COMPLETIONS, {"model": "tiny", "prompt": "a b", "max_tokens": 9, "n": 2, "logprobs": 2}),
        (CHAT, {"messages": MESSAGES, "max_tokens": 7, "logprobs": True, "top_logprobs": 3}),
        (COMPLETIONS, {"prompt": "score " * 300, "echo": True, "logprobs": 20, "max_tokens": 0}),
        (COMPLETIONS, {"prompt": [[300, 301], [302]], "max_tokens": 3}),
    ]
    requests = [(url, {**body, "seed": 5}) for url, body in requests]
    enveloped = [{"method": "POST", "url": url, "body": body} for url, body in requests]
    either_job.write([*enveloped, *(body for _, body in requests)])
    log = either_job.run()

    rows = either_job.rows()
    assert [row["custom_id"] for row in rows] == [f"line-{n}" for n in range(1, 9)]
    assert len({row["id"] for row in rows}) == 8
    num_generated = 0
    for row, (url, body) in zip(rows, requests * 2, strict=True):
        expected, found = tiny_server.post(url, body).json(), row["response"]["body"]
        assert list(row) == ["id", "custom_id", "response", "error"]
        assert (row["response"]["status_code"], row["error"]) == (200, None)
        assert found.keys() == expected.keys()
        assert found["choices"] == expected["choices"]
        num_generated += expected["usage"]["completion_tokens"]
    assert "8 succeeded, 0 failed" in log
    assert f" {num_generated} generated" in log


def test_each_bad_row_gets_an_error_row_and_the_rest_go_on(either_job):
    good = b'{"prompt": "fine", "max_tokens": 2}'
    bad = [
        (b'{"prompt": "torn', 400, "not valid JSON"),
        (b'{"custom_id": "line-1", "prompt": "again"}', 400, "line 1 already has this id"),
        (b'{"prompt": "%s"}' % (b"x " * 5000), 400, "maximum context length"),
        (b'{"custom_id": "huge", "prompt": "%s"}' % (b"x" * 5_000_000), 413, "--max-request-bytes"),
        (b'{"prompt": "caf\xe9"}', 400, "Windows-1252"),
        (b"[1, 2]", 400, "must be an object"),
        (b'{"text": "x"}', 400, '"prompt" or "messages"'),
        (b'{"prompt": "x", "temperature": -1}', 400, "temperature"),
        (b'{"prompt": "x", "colour": 1}', 400, "colour"),
        (b'{"prompt": "x", "model": "other"}', 404, "this server has tiny"),
        (b'{"prompt": "x", "custom_id": [1]}', 400, "custom_id"),
        (b'{"url": "/v1/embeddings", "body": {"input": "x"}}', 400, "url"),
        (b'{"method": "GET", "body": {"prompt": "x"}}', 400, "method"),
        (b'{"max_tokens": 1, "body": {"prompt": "x"}}', 400, "max_tokens"),
        (b'{"body": "x"}', 400, "body"),
        (b'{"prompt": "x", }', 400, "no comma before"),
        (b"{'prompt': 'x'}", 400, "json.dumps"),
        (b"// exported today", 400, "no comments"),
        (b"```", 400, "code fence"),
        (b'{"prompt": %s}' % (b"[" * 100_000), 400, "not valid JSON"),
    ]
    either_job.input.write_bytes(b"".join(good + b"\n" + row + b"\n" for row, _, _ in bad) + good)
    log = either_job.run(status=3)

    rows = either_job.rows()
    assert [row["error"] for row in rows[::2]] == [None] * (len(bad) + 1)
    for index, (row, (_, status, cause)) in enumerate(zip(rows[1::2], bad, strict=True)):
        assert row["response"]["status_code"] == status
        assert row["error"]["code"]
        assert row["error"]["message"].startswith(f"line {2 * index + 2}: ")
        assert cause in row["error"]["message"]
    assert rows[5]["error"]["code"] == "context_length_exceeded"
    assert rows[7]["custom_id"] == "huge"
    assert f"{len(bad)} failed" in log
    assert rows[1]["error"]["message"] in log
    either_job.run(status=3)


def test_a_row_of_any_size_near_the_limit_is_answered_or_refused_for_good(make_job, serve):
    limit = 65536
    job = make_job("--retry-timeout", 5, server=serve("--max-request-bytes", limit))
    job.write({"prompt": "x", "user": "u" * size} for size in range(limit - 400, limit + 8, 8))
    job.run("--max-tokens", 1, "--temperature", 0.123456789012345, status=3)
    statuses = [row["response"]["status_code"] for row in job.rows()]
    assert statuses == sorted(statuses)
    assert set(statuses) == {200, 413}


def test_line_separators_are_escaped(either_job):
    text = "a\u2028b\u2029c\x85d\x0be\x1cf"
    either_job.write([{"custom_id": text, "prompt": text, "echo": True, "max_tokens": 0}])
    either_job.run()
    (row,) = either_job.rows()
    assert row["custom_id"] == row["response"]["body"]["choices"][0]["text"] == text


def test_flags_are_only_defaults(served_job, tiny_server):
    own = {"max_tokens": 5, "temperature": 1, "seed": 3}
    shared = {"prompt": "x", "ignore_eos": True}
    unset = dict.fromkeys(own)
    served_job.write([shared, shared | unset, shared | own, shared | {"stream": True}])
    served_job.run("--max-tokens", 11, "--temperature", 0, "--seed", 1)

    def choices(**fields):
        return tiny_server.post(COMPLETIONS, shared | fields).json()["choices"]

    greedy = choices(max_tokens=11, temperature=0)
    found = [each[2] for each in answers(served_job.rows())]
    assert found == [greedy, greedy, choices(**own), greedy]


def test_each_row_has_a_seed_of_its_own_which_the_jobs_seed_fixes(served_job):
    served_job.write([{"prompt": "same", "ignore_eos": True, "seed": None}] * 4)

    def texts(*flags):
        served_job.run("--overwrite", *flags)
        return [choices[0]["text"] for _, _, choices in answers(served_job.rows())]

    first = texts("--seed", 1)
    assert texts("--seed", 1) == first
    assert len({*first, *texts("--seed", 2), *texts(), *texts()}) == 16


def test_a_pipe_is_answered_row_by_row(either_job):
    command = either_job.command("--max-tokens", 2)
    command[command.index("-i") + 1] = command[command.index("-o") + 1] = "-"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        for row in prompts(3):
            print(as_lines([row]), end="", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["custom_id"] == row["custom_id"]
        assert process.communicate(timeout=DEADLINE_SECONDS)[0] == ""
    assert process.returncode == 0


@pytest.mark.parametrize(
    "flags",
    [
        ("--memory", "1GiB"),
        ("some/model",),
        ("--temperature", "nan"),
        ("--seed", "-1"),
        ("--encoding", "klingon"),
    ],
    ids=str,
)
def test_wrong_usage_is_refused_before_any_file_is_touched(served_job, flags):
    served_job.write(prompts(1))
    served_job.run(*flags, status=2)
    assert not served_job.output.exists()


def test_nan_and_infinity_are_named_with_a_remedy_in_a_row_and_a_request(served_job, tiny_server):
    cases = [("prompt", "NaN"), ("top_p", "Infinity"), ("temperature", "-Infinity")]
    bodies = [{"prompt": "x", field: float(value)} for field, value in cases]
    served_job.write({"custom_id": f"row-{i}", **body} for i, body in enumerate(bodies))
    served_job.run(status=3)
    assert [row["custom_id"] for row in served_job.rows()] == ["row-0", "row-1", "row-2"]
    for (field, value), body, row in zip(cases, bodies, served_job.rows(), strict=True):
        reply = tiny_server.post(COMPLETIONS, body)
        assert (reply.status, reply.json()["error"]["param"]) == (400, field)
        for message in (row["error"]["message"], reply.json()["error"]["message"]):
            assert f"JSON has no {value.lstrip('-')}" in message
            assert "leave the field out" in message

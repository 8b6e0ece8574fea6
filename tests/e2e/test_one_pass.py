"""One pass through a real server and worker, by every way in. `./run test quick` runs only this."""

from tests.e2e.answers.transcripts import F32_TOLERANCE
from tests.e2e.batch.jobs import Job
from tests.e2e.client import GREEDY
from tests.e2e.models import random_tokens
from tests.e2e.reference import Reference


def test_grpc_http_and_a_batch_give_the_references_answer_and_leave_nothing(serve, tmp_path):
    server = serve("--kv-cache-dtype", "f32")
    prompt = random_tokens(40, seed=0)
    choice = server.client.generate(prompt, max_tokens=20, **GREEDY)
    assert len(choice.tokens) == len(choice.logprobs) == 20
    assert Reference(server.model).error(prompt + choice.tokens, choice.logprobs) < F32_TOLERANCE
    assert choice.tokens == [position.top[0][0] for position in choice.logprobs]

    body = {"prompt": prompt, "max_tokens": 20, "temperature": 0, "ignore_eos": True}
    assert server.post("/v1/completions", body).json()["choices"][0]["text"] == choice.text
    events = server.post("/v1/completions", body | {"stream": True}).events()
    assert "".join(event["choices"][0]["text"] for event in events) == choice.text

    where = ["--server", server.grpc_address]
    job = Job(server.binary, where, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    job.write([body])
    job.run()
    (row,) = job.rows()
    assert row["response"]["body"]["choices"][0]["text"] == choice.text

    server.wait_until_clean()
    server.assert_within_plan()

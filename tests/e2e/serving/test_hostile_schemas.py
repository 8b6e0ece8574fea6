"""No schema takes the server past its memory, or harms another request.

`./run benchmark schemas` does the same with 200 requests and a real model.
"""

import resource

from tests.e2e.client import collect
from tests.e2e.schema_crowd import HOSTILE, send_crowd
from tests.e2e.server import MIB, is_alive, suspend, wait_for


def test_a_crowd_of_hostile_and_honest_schemas_harms_nobody(serve):
    server = serve("--grammar-memory", "96MiB")
    pid = server.wait_for_status(lambda status: status["grammars"]["pid"])["grammars"]["pid"]
    watch = send_crowd(server, 2 * len(HOSTILE))

    assert watch.peak_rss_bytes <= server.plan["host"]["total"]
    assert server.wait_until_idle()["grammars"]["pid"] == pid
    server.assert_within_plan()
    (process,) = server.grammar_processes()
    assert 0 < process.rlimit(resource.RLIMIT_AS)[0] < 96 * MIB  # No limit is -1.
    wait_for(lambda: not process.children(), "the compilers to exit")


def test_many_choices_fit_the_least_memory(serve, real_model_dir):
    server = serve("--grammar-memory", "80MiB", model=real_model_dir)
    choices = collect(server.client.start("a", constraint={"regex": "#.{1,3}"}, n=64, seed=1))
    assert [(choice.text[0], choice.finish_reason) for choice in choices] == [("#", "stop")] * 64


def test_a_long_reply_forgets_states_instead_of_failing(serve, real_model_dir):
    server = serve("--grammar-memory", "80MiB", model=real_model_dir)
    fields = {"constraint": {"regex": "[a-z ]{1,1000}"}, "logit_bias": {2: -100}, "max_tokens": 200}
    assert len(server.client.generate("Once upon a time", temperature=0, **fields).tokens) == 200


def test_the_grammar_process_dies_with_the_scheduler(serve):
    server = serve()
    server.wait_for_status(lambda status: status["grammars"]["pid"])
    (process,) = server.grammar_processes()
    suspend(process.pid)  # Or it would exit by itself, at the end of its socket.
    server.expected_exit = -9
    server.process.kill()
    wait_for(lambda: not is_alive(process), "the grammar process to die")

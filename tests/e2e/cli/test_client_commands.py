"""`cistern generate`, `chat`, `status`, `flush`, `sleep` and `wake`."""

import json
import re
import signal
import socket
import subprocess

import jsonschema
import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import pb
from tests.e2e.commands import run_cistern
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.scripted_model import ScriptedModel
from tests.e2e.server import wait_for
from tests.e2e.weather_chat import ANSWER, SCHEMA, SCRIPTS, TEMPLATE, THOUGHT

FLAGS = ("--temperature", "0", "--max-tokens", "12", "--ignore-eos")
FIELDS = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def run(server, *arguments, stdin=b"", expected_exit=0):
    """Returns stdout, or after a failure the one line of stderr."""
    command = [server.binary, *arguments, "--server", server.grpc_address]
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=DEADLINE_SECONDS)
    assert result.returncode == expected_exit, result.stderr
    assert len(result.stderr.splitlines()) == (1 if expected_exit else 0), result.stderr
    return (result.stderr if expected_exit else result.stdout).decode()


def answer(server, *turns):
    chat = pb.Chat(messages=[{"role": role, "content": content} for role, content in turns])
    return server.client.generate(chat, **FIELDS).text


def test_generate_sends_a_chat_unless_raw(tiny_server):
    expected = answer(tiny_server, ("user", "héllo")) + "\n"
    assert run(tiny_server, "generate", "héllo", *FLAGS) == expected
    assert run(tiny_server, "generate", "-", *FLAGS, stdin="héllo".encode()) == expected
    raw = tiny_server.client.generate("héllo", **FIELDS).text + "\n"
    assert run(tiny_server, "generate", "héllo", "--raw", *FLAGS) == raw != expected


def test_generate_passes_on_the_sampling_flags(tiny_server):
    fields = {"temperature": 1.5, "top_p": 0.9, "top_k": 30, "min_p": 0.02, "seed": 5}
    fields |= {"repetition_penalty": 1.5, "max_tokens": 200}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    expected = tiny_server.client.generate("abc", stop=["zz"], **fields).text + "\n"
    assert run(tiny_server, "generate", "abc", "--raw", "--stop", "zz", *flags) == expected


def test_model_without_a_template_completes_text_and_cannot_chat(serve, tmp_path):
    folder = TinyModel().write(tmp_path)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text("{}")
    server = serve(model=folder)
    expected = server.client.generate("abc", **FIELDS).text + "\n"
    assert run(server, "generate", "abc", *FLAGS) == expected
    assert "no chat template" in run(server, "chat", expected_exit=1)


def test_bad_input_gets_one_line_that_names_it(tiny_server):
    assert "context" in run(tiny_server, "generate", "abc", "--max-tokens=9999", expected_exit=1)
    assert "UTF-8" in run(tiny_server, "generate", "-", stdin=b"\xff", expected_exit=1)


@pytest.mark.parametrize(
    "flags",
    [
        "--top-p 3",
        "--min-p -1",
        "--top-k -2",
        "--temperature nan",
        "--repetition-penalty 0",
        "--max-tokens -1",
        "--stop \udcff",
        "--system \udcff",
        "--system b --raw",
        "--thinking-token-budget -1",
        "--regex \udcff",
        "--tls-cert without-its-key.pem",
    ],
    ids=ascii,
)
def test_wrong_usage_exits_with_2_and_names_the_flag(tiny_server, flags):
    command = [tiny_server.binary, "generate", "a", "--server", tiny_server.grpc_address]
    result = subprocess.run([*command, *flags.split()], capture_output=True, text=True)
    assert result.returncode == 2 and flags.split()[0] in result.stderr


def test_chat_remembers_until_cleared(tiny_server):
    opening = [("system", "be brief"), ("user", "one")]
    first = answer(tiny_server, *opening)
    second = answer(tiny_server, *opening, ("assistant", first), ("user", "two"))
    lines = b"one\n\ntwo\r\n/clear\none"
    output = run(tiny_server, "chat", "--system", "be brief", *FLAGS, stdin=lines)
    assert output == f"{first}\n{second}\n{first}\n"


def test_generate_takes_each_constraint(build_dir, tiny_server, tmp_path):
    (tmp_path / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    (tmp_path / "grammar.ebnf").write_text('root ::= "(" "é" ")"')

    def answer(*flags, **options):
        command = ("generate", "a", "--server", tiny_server.grpc_address, *flags)
        return run_cistern(build_dir, *command, cwd=tmp_path, **options)

    jsonschema.validate(json.loads(answer("--json-schema", "schema.json").stdout), SCHEMA)
    assert answer("--grammar", "grammar.ebnf").stdout == "(é)\n"
    assert re.fullmatch("[0-9]{3}\n", answer("--regex", "[0-9]{3}").stdout)
    assert answer("--choices", "up,down").stdout in ("up\n", "down\n")

    cut = answer("--json-object", "--max-tokens", 1, status=1)
    assert cut.stdout.startswith("{") and "incomplete" in cut.stderr
    assert "incomplete" in answer("--choices", "a-b,c-d", "--stop", "-", status=1).stderr
    (tmp_path / "comma.json").write_text('{"type": "null",}')
    assert "comma.json: is not" in answer("--json-schema", tmp_path / "comma.json", status=1).stderr
    assert "missing.json" in answer("--json-schema", "missing.json", status=1).stderr
    assert "excludes" in answer("--regex", "a", "--choices", "b", status=2).stderr
    pid = tiny_server.status()["grammars"]["pid"]
    assert re.search(rf"^grammars .* cached .*\(pid {pid}\)$", run(tiny_server, "status"), re.M)


def test_reasoning_goes_to_stderr_and_stays_in_the_chat(build_dir, serve, tmp_path):
    model = ScriptedModel(tmp_path, {"only": SCRIPTS["thought"]})
    server = serve("--chat-template", TEMPLATE, model=model.folder)
    command = ("chat", "--temperature", 0, "--server", server.grpc_address)
    result = run_cistern(build_dir, *command, "--reasoning-effort", "low", input="one\ntwo\n")
    assert (result.stdout, result.stderr) == (f"{ANSWER}\n" * 2, f"{THOUGHT}\n\n" * 2)

    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    turns = ([one], [one, {"role": "assistant", "content": ANSWER, "reasoning": THOUGHT}, two])
    prompts = [server.client.tokenize({"messages": x, "reasoning_effort": "low"}) for x in turns]
    server.wait_until_idle()
    assert server.metrics()("prompt_tokens_total") == sum(map(len, prompts))

    flags = ("--thinking-token-budget", 2, "--max-tokens", 20)
    assert THOUGHT not in run_cistern(build_dir, *command, *flags, input="one").stderr


def test_interrupt_stops_an_answer_and_a_second_leaves_the_chat(tiny_server):
    # A shell's background job ignores SIGINT, and its children inherit that.
    command = ["env", "--default-signal=INT", tiny_server.binary, "chat", *FLAGS]
    command += ["--server", tiny_server.grpc_address]
    tiny_server.wait_until_idle()  # The metrics count an earlier request a little past its reply.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        try:
            with tiny_server.frozen():
                chat.stdin.write(b"one\n")
                chat.stdin.flush()
                tiny_server.wait_for_requests(1)
                chat.send_signal(signal.SIGINT)
                assert chat.stdout.readline() == b"\n"
            chat.stdin.write(b"two\n")
            chat.stdin.flush()
            text = answer(tiny_server, ("user", "one"), ("assistant", ""), ("user", "two")) + "\n"
            assert chat.stdout.read(len(text.encode())).decode() == text
            wait_for(lambda: chat.send_signal(signal.SIGINT) or chat.poll(), "the chat to end")
            assert chat.returncode == -signal.SIGINT
        finally:
            chat.kill()
    tiny_server.wait_until_idle()


def test_admin_commands_show_and_change_the_state(serve):
    server = serve()
    server.client.generate(random_tokens(64, seed=1), max_tokens=1)
    status = server.wait_until_idle()
    assert json.loads(run(server, "status", "--json")) == status
    assert "4 cached" in run(server, "status")
    assert "4 blocks" in run(server, "flush")
    assert "freed" in run(server, "sleep")
    assert server.status()["state"] == "asleep"
    assert "asleep" in run(server, "generate", "abc", expected_exit=1)
    assert "took back" in run(server, "wake")
    assert server.status()["state"] == "serving"


@pytest.mark.parametrize("command", ["generate a", "chat", "status", "flush", "sleep", "wake"])
def test_command_says_when_nothing_listens(build_dir, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        arguments = [build_dir / "bin/cistern", *command.split(), "--server", address]
        result = subprocess.run(arguments, input="", capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert address in line and "cistern serve" in line

"""A pipeline's server: how it starts, what it says, and that it never outlives its owner."""

import logging
import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.clients.programs import SMALL, wait_until_gone
from tests.e2e.models import random_tokens
from tests.e2e.server import is_idle, wait_for


@pytest.fixture
def pipeline(cistern, build_dir, tiny_model_dir):
    def start(model=tiny_model_dir, **flags):
        return cistern.pipeline(model, executable=build_dir / "bin/cistern", **SMALL | flags)

    return start


def processes_of(pipe):
    worker = psutil.Process(pipe.status()["workers"][0]["pid"])
    return [worker.parent(), worker]


def test_the_workers_hold_nothing_once_a_job_has_ended(pipeline):
    with pipeline() as pipe:
        scheduler, worker = processes_of(pipe)
        for batch in range(3):
            prompts = [random_tokens(20 * (batch + 1), seed) for seed in range(200)]
            assert len(pipe(prompts, max_tokens=8)) == 200
            steps = pipe.status()["steps"]
            status = wait_for(lambda: is_idle(now := pipe.status()) and now, "the last release")
            assert status["steps"] == steps > 0
            assert [(row["sequences"], row["blocks_held"]) for row in status["workers"]] == [(0, 0)]
    assert not scheduler.is_running()
    wait_until_gone([worker])


def test_keywords_become_flags(pipeline):
    flags = {"served_model_name": "--a b", "max_model_len": 100, "memory": 1 << 30}
    with pipeline(no_prefix_cache=True, enforce_eager=False, revision=None, **flags) as pipe:
        assert (pipe.info()["name"], pipe.info()["max_model_len"]) == ("--a b", 100)
        for _ in range(2):
            assert pipe(random_tokens(40, seed=0), max_tokens=1)["usage"]["cached_tokens"] == 0


def test_a_pipeline_quantises_when_it_is_asked_to(pipeline):
    def logprobs(**flags):
        with pipeline(**flags) as pipe:
            return pipe("abc", max_tokens=1, temperature=0, logprobs=0)["logprobs"]

    plain = logprobs(quantization="none")
    assert logprobs(quantization="int4") != plain
    assert logprobs(kv_cache_dtype="int8") != plain


@pytest.mark.parametrize(
    "flag, value", [("memory", "1MiB"), ("memory", "much"), ("chat_template", "{% if"), ("x_y", 1)]
)
def test_a_failure_to_start_has_the_servers_message(
    cistern, pipeline, build_dir, tiny_model_dir, flag, value
):
    flags = [f"--{name.replace('_', '-')}={v}" for name, v in (SMALL | {flag: value}).items()]
    command = [build_dir / "bin/cistern", "serve", tiny_model_dir, *flags]
    direct = subprocess.run(command, capture_output=True, text=True)
    with pytest.raises(cistern.StartupError) as raised:
        pipeline(**{flag: value})
    expected = f"the server exited with status {direct.returncode}:\n{direct.stderr.strip()}"
    assert str(raised.value) == expected


def test_a_missing_program_or_a_flag_that_it_cannot_have_is_named(cistern, pipeline, tmp_path):
    with pytest.raises(cistern.StartupError, match=r"cannot find .*absent.*`executable`"):
        cistern.pipeline(executable=tmp_path / "absent")
    with pytest.raises(TypeError, match="takes no 'tls_cert'"):
        pipeline(tls_cert="cert.pem")


def test_the_servers_log_goes_to_logging_and_never_fills_its_pipe(pipeline, caplog, capfd):
    caplog.set_level(logging.INFO, "cistern.server")
    with pipeline(kv_cache_tokens=1024) as pipe:
        pipe(["a"] * 1000, max_tokens=1)
        pipe("a", max_tokens=1, request_id="the-last")
        wait_for(lambda: "the-last" in caplog.text, "the last request's line")
    assert len(caplog.text) > 1 << 16
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert any("1024" in warning.replace(",", "") for warning in warnings)
    assert capfd.readouterr() == ("", "")


def test_a_server_that_dies_is_reported(cistern, pipeline):
    with pipeline() as pipe:
        processes_of(pipe)[0].kill()
        with pytest.raises(cistern.UnavailableError, match="the server was killed by signal 9"):
            pipe("a")


def test_dropping_a_pipeline_stops_its_server_but_not_under_a_map(pipeline):
    pipe = pipeline()
    processes = processes_of(pipe)
    results = pipe.map(["a", "b"], max_tokens=1, progress=False)
    del pipe
    assert len(list(results)) == 2
    wait_until_gone(processes)


@pytest.mark.parametrize(
    "ending, status",
    [
        ("pass", 0),
        ("raise SystemExit(3)", 3),
        ("os._exit(4)", 4),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_the_server_ends_with_python(program, tiny_model_dir, ending, status):
    code = f"""
        import os, signal, sys, cistern
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as thread:  # The server outlives the thread that started it.
            pipe = thread.submit(cistern.pipeline, sys.argv[1], **{SMALL}).result()
        results = pipe.map(["a"] * 1000, max_tokens=100, window=16, progress=False)
        print(next(results)["prompt"])
        stream = pipe.stream("a")
        sys.stdin.read()
        {ending}
    """
    script = program(code, tiny_model_dir)
    assert script.read_line() == "a"
    processes = script.descendants()
    script.finish(status)
    wait_until_gone(processes)
    assert not script.stderr()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_server_ends_with_python_during_a_download(program, tmp_path, number):
    code = """
        import signal, sys, cistern
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wait = cistern._loop.wait  # From here on, Python knows of the server that it has started.
        cistern._loop.wait = lambda future: print("waiting") or wait(future)
        try:
            cistern.pipeline("some/model", device="cpu")
        except KeyboardInterrupt:
            sys.stdin.read()
    """
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        script = program(code, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="0", no_proxy="*", **hub)
        assert script.read_line() == "waiting"
        with silent_hub.accept()[0]:
            processes = script.descendants()
            os.killpg(script.process.pid, number)
            wait_until_gone(processes)


def test_ctrl_c_leaves_the_model_loaded(program, tiny_model_dir):
    code = f"""
        import os, signal, sys, cistern
        signal.signal(signal.SIGINT, lambda *_: None)
        with cistern.pipeline(sys.argv[1], **{SMALL}) as pipe:
            os.killpg(0, signal.SIGINT)
            print(len(pipe("a", max_tokens=500, ignore_eos=True)["token_ids"]))
            print(pipe.status()["state"], pipe.status()["epoch"])
    """
    assert program(code, tiny_model_dir).finish() == "500\nserving 1\n"


def test_a_fork_is_refused_the_client_and_does_its_parent_no_harm(program, tiny_model_dir):
    code = f"""
        import multiprocessing, os, sys, warnings, cistern
        warnings.simplefilter("ignore", DeprecationWarning)  # Of any fork beside threads.
        with cistern.pipeline(sys.argv[1], **{SMALL}) as pipe:
            stream = pipe.stream("a", max_tokens=500, ignore_eos=True)
            if (child := os.fork()) == 0:
                print(len(os.listdir("/proc/self/task")))  # None of gRPC's threads runs here.
                for use in (pipe.status, lambda: cistern.connect(pipe.address), stream.__next__):
                    try:
                        use()
                    except cistern.Error as error:
                        print("spawn" in str(error))
                sys.exit()  # Through the end of the block, and the exit handlers.
            print(os.waitpid(child, 0)[1])
            with multiprocessing.get_context("fork").Pool(2) as pool:
                prompts = pool.imap(str, range(50))
                print(len(pipe(prompts, max_tokens=1)))
            print(sum(len(chunk["token_ids"]) for chunk in stream))
    """
    assert program(code, tiny_model_dir).finish().split() == ["1", *["True"] * 3, "0", "50", "500"]


def test_a_fork_may_drop_the_client(program, server):
    code = """
        import os, signal, sys, warnings, cistern
        warnings.simplefilter("ignore", DeprecationWarning)  # Of any fork beside threads.
        client = cistern.connect(sys.argv[1])
        if (child := os.fork()) == 0:
            signal.alarm(60)
            del client
            sys.exit()
        print(os.waitpid(child, 0)[1])
        print(client.info()["name"])
    """
    script = program(code, server.grpc_address)
    assert script.read_line() == "0"
    assert script.finish() == "long\n"

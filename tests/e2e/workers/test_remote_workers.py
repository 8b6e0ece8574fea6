"""Workers that someone else started, on TCP."""

import platform
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY, collect
from tests.e2e.cuda_server import cuda_flags, simulator_reports
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.ports import reserve_address
from tests.e2e.reference import table
from tests.e2e.remote_worker import TOKEN, RemoteWorker, worker_pb, write_token
from tests.e2e.server import suspend, wait_for
from tests.e2e.workers.answer import answer


def test_late_worker_is_waited_for_and_a_dead_one_attached_again(start_worker, attach, serve):
    first, late_address = start_worker(), reserve_address()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(attach, [first, late_address], "--kv-cache-tokens", POOL_TOKENS)
        with pytest.raises(TimeoutError):
            starting.result(timeout=0.5)
        late = start_worker(listen=late_address)
        server = starting.result()
    assert not server.workers()
    assert answer(server) == answer(serve("--tensor-parallel-size", 2))

    expected = undisturbed(server, 2)
    with live_streams(server, 2) as choices:
        late.process.kill()
        late.process.wait()  # Until then it may hold the port.
        first.wait_until_empty()
        replacement = start_worker(listen=late_address)
    assert choices == expected
    assert "other hardware" not in server.log()
    pids = [row["pid"] for row in server.wait_until_idle()["workers"]]
    assert pids == [first.process.pid, replacement.process.pid]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates an old x86-64 CPU")
def test_rank_that_comes_back_on_an_older_cpu_serves_and_is_warned_of(start_worker, attach):
    workers = [start_worker(), start_worker(listen=reserve_address())]
    server = attach(workers)
    request = {"prompt": random_tokens(40, 0), "max_tokens": 0, "prompt_logprobs": {}}
    before = server.client.generate(**request)
    workers[1].process.kill()
    workers[1].process.wait()
    start_worker(listen=workers[1].address, launcher=["qemu-x86_64", "-cpu", "Nehalem"])
    wait_for(lambda: "the workers are back" in server.log(), "the new epoch")
    assert re.findall(r"back on other hardware.* rank=(\d).*EMU128, float32", server.log()) == ["1"]
    after = server.client.generate(**request)
    assert table(after.prompt_logprobs) == pytest.approx(table(before.prompt_logprobs), abs=0.1)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_lost_scheduler_is_forgotten_and_the_next_may_differ(start_worker, attach, serve, blow):
    workers = [start_worker("--scheduler-timeout", 2) for _ in range(2)]
    old = attach(workers)
    old.expected_exit = -signal.SIGKILL
    with pytest.raises(grpc.RpcError), live_streams(old, 1):
        assert all(worker.state().num_sequences == 1 for worker in workers)
        old.process.send_signal(blow)
        for worker in workers:
            worker.wait_until_empty()
        old.process.kill()
    for worker in workers:
        worker.wait_until_free()  # A scheduler that is turned away tries again in a later epoch.

    other = TinyModel(seed=1, layers=3)
    new = attach(workers[::-1], "--kv-cache-tokens", 512, model=other)
    assert new.status()["epoch"] == 1
    assert answer(new) == answer(serve("--tensor-parallel-size", 2, model=other))


def test_rank_that_waits_for_a_frozen_one_notices_that_the_scheduler_died(start_worker, attach):
    waiting, frozen = start_worker(), start_worker()
    server = attach([waiting, frozen])
    suspend(frozen.process.pid)
    call = server.client.start("abc", max_tokens=4)
    wait_for(lambda: waiting.state().num_sequences, "the step to begin")
    server.expected_exit = -signal.SIGKILL
    server.process.kill()
    # Well before the collective's own timeout of 300 seconds.
    wait_for(lambda: not waiting.state().num_sequences, "the sequence to go", seconds=60)
    call.cancel()


CUDA_FLAGS = cuda_flags("--gpu-memory", "4GiB", "--kv-cache-tokens", 256)


@pytest.fixture
def start_on_gpu(build_dir, start_worker):
    """start_on_gpu(gpu, *settings, listen=...) is `start_worker` on one of two simulated GPUs."""
    simulator = [f"LD_LIBRARY_PATH={build_dir / 'gpusim'}", "CUDA_VISIBLE_DEVICES=0,1"]

    def start(gpu, *settings, **options):
        launcher = ["env", *simulator, "GPUSIM_DEVICES=2", *settings]
        return start_worker(
            "--gpu", gpu, program="cistern-worker-cuda", launcher=launcher, **options
        )

    return start


def test_worker_whose_gpu_fails_exits_with_1_to_be_replaced(cuda_model_dir, start_on_gpu, attach):
    failing = start_on_gpu(0, "GPUSIM_FAIL=cudaGraphLaunch:8", listen=reserve_address())
    server = attach([failing], *CUDA_FLAGS, model=cuda_model_dir)
    call = server.client.start("a", max_tokens=12, **GREEDY)
    assert failing.process.wait(DEADLINE_SECONDS) == 1
    start_on_gpu(0, listen=failing.address)
    assert len(collect(call)[0].tokens) == 12
    wait_for(lambda: "launching a graph" in server.log(), "the cause")


def test_gpu_that_waits_for_a_killed_rank_lives_and_joins_the_next(
    cuda_model_dir, start_on_gpu, attach
):
    survivor, doomed = start_on_gpu(0), start_on_gpu(1, listen=reserve_address())
    server = attach([survivor, doomed], *CUDA_FLAGS, model=cuda_model_dir)
    fields = {"max_tokens": 4, "logprobs": 2, **GREEDY}
    expected = server.client.generate("a", **fields)
    server.wait_until_idle()

    suspend(doomed.process.pid)
    call = server.client.start("a", **fields)
    wait_for(lambda: survivor.state().num_sequences, "the step to begin")
    doomed.process.kill()
    doomed.process.wait()
    replacement = start_on_gpu(1, listen=doomed.address)
    assert collect(call) == [expected]
    pids = [row["pid"] for row in server.wait_until_idle()["workers"]]
    assert pids == [survivor.process.pid, replacement.process.pid]
    assert not simulator_reports(survivor.log())


def test_second_scheduler_waits_until_the_first_has_gone(start_worker, attach):
    worker = start_worker()
    first = attach([worker])
    expected = answer(first)
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(attach, [worker])
        with pytest.raises(TimeoutError):
            starting.result(timeout=1)
        assert answer(first) == expected
        assert first.status()["epoch"] == 1
        first.stop()
        assert answer(starting.result()) == expected


def test_model_may_be_elsewhere_but_not_another(start_worker, attach, refusal, token, tmp_path):
    same, tuned = TinyModel().write(tmp_path / "same"), TinyModel(seed=1).write(tmp_path / "tuned")
    ours = TinyModel().write(tmp_path / "ours")
    right, wrong = start_worker("--model", same), start_worker("--model", tuned)
    flags = ("--workers", f"{right.address},{wrong.address}", "--worker-token-file", token)
    message = refusal(ours, *flags).splitlines()[-1]
    assert f"rank 1 at {wrong.address}: {tuned} is not the model" in message
    assert len(answer(attach([right], model=ours)).tokens) == 20


def test_rank_that_its_host_cannot_hold_is_refused(start_worker, refusal, token, tmp_path):
    deep = TinyModel(layers=256, hidden_size=64, intermediate_size=16, kv_heads=4).write(tmp_path)
    flags = ("--workers", start_worker().address, "--worker-token-file", token)
    four_terabytes = ("--kv-cache-tokens", 1 << 25, "--kv-cache-dtype", "f32")
    assert "its host has" in refusal(deep, *flags, *four_terabytes)


def test_every_call_needs_the_token(start_worker, refusal, tiny_model_dir, tmp_path):
    worker = start_worker()
    wrong = write_token(tmp_path, "only-for-tests-0123456780")
    for flags in ((), ("--worker-token-file", wrong)):
        stderr = refusal(tiny_model_dir, "--workers", worker.address, *flags)
        assert "the token is missing or wrong" in stderr
    worker.state()  # The connection is let in, so that each call's own check is what refuses it.
    for method in worker_pb.DESCRIPTOR.services_by_name["WorkerService"].methods:
        request = getattr(worker_pb, method.input_type.name)()
        call = getattr(worker.stub, method.name)
        with pytest.raises(grpc.RpcError) as raised:
            list(call(iter([request]))) if method.client_streaming else call(request)
        assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


def test_token_saved_on_windows_is_the_same_token(start_worker, serve, tmp_path):
    saved = tmp_path / "saved.txt"
    saved.write_text(f"\ufeff{TOKEN} \r\n\r\n")
    assert answer(serve("--workers", start_worker().address, "--worker-token-file", saved)).tokens


def self_signed(folder, name):
    """The paths of a certificate for 127.0.0.1, and of its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return certificate, key


def test_mutual_tls_lets_in_only_a_signed_scheduler(build_dir, serve, tmp_path):
    (own, own_key), (known, known_key), stranger = (
        self_signed(tmp_path, name) for name in ("worker", "scheduler", "stranger")
    )
    flags = ("--tls-cert", own, "--tls-key", own_key, "--tls-client-ca", known)
    with RemoteWorker(build_dir, *flags) as worker:

        def state_for(certificate=None, key=None):
            pems = (path and path.read_bytes() for path in (own, key, certificate))
            credentials = grpc.ssl_channel_credentials(*pems)
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.secure_channel(worker.address, credentials, options) as channel:
                call = channel.unary_unary("/cistern.worker.v1.WorkerService/GetState")
                return call(b"", timeout=DEADLINE_SECONDS)

        assert state_for(known, known_key)
        for attempt in (worker.state, state_for, lambda: state_for(*stranger)):
            with pytest.raises(grpc.RpcError):
                attempt()
        tls = ("--worker-tls-cert", known, "--worker-tls-key", known_key, "--worker-tls-ca", own)
        server = serve("--workers", worker.address, *tls)
        assert len(answer(server).tokens) == 20
        wait_for(lambda: "serving scheduler" in worker.log(), "the worker's log")
        server.stop()


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ((), 2, "--listen on TCP needs --token-file"),
        (("--tls-cert", "a", "--tls-key", "b"), 2, "go together"),
        (("--token-file", "/dev/null"), 1, "a token is one line of 16"),
    ],
    ids=["open", "one-way-tls", "empty-token"],
)
def test_worker_does_not_listen_unprotected(build_dir, flags, status, complaint):
    command = [build_dir / "bin" / "cistern-worker", "--listen", "127.0.0.1:0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert result.returncode == status
    assert complaint in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ("--workers", "no-port"),
        ("--workers", "127.0.0.1:1,127.0.0.1:1"),
        ("--tensor-parallel-size", 2, "--workers", "127.0.0.1:1"),
        ("--worker-token-file", "token"),
        ("--step-timeout", 0),
    ],
    ids=["no-port", "twice", "count", "no-workers", "timeout"],
)
def test_wrong_usage_exits_with_2_and_names_the_flag(refusal, tiny_model_dir, flags):
    assert flags[0] in refusal(tiny_model_dir, *flags, status=2)

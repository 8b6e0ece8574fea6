"""A worker that has only a token keeps nothing that a caller without it sends."""

import socket
from contextlib import ExitStack, suppress

import grpc
import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.remote_worker import TOKEN, RemoteWorker, worker_pb
from tests.e2e.server import MIB, proc_number
from tests.e2e.workers.answer import answer

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_WAITING = 256


def connect(worker):
    """Returns once the worker has accepted the connection."""
    host, port = worker.address.split(":")
    connection = socket.create_connection((host, int(port)), DEADLINE_SECONDS)
    assert connection.recv(4096)
    return connection


def read_to_the_end(connection):
    with suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def get_state(address, token, message=b""):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        call = channel.unary_unary("/cistern.worker.v1.WorkerService/GetState")
        try:
            call(message, metadata=[("cistern-token", token)], timeout=DEADLINE_SECONDS)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def test_large_message_without_the_token_takes_no_memory(start_worker):
    worker = start_worker()
    before_kib = proc_number(worker.process.pid, "status", "VmHWM")
    request = worker_pb.InitializeRequest(model_dir="x" * 64 * MIB)
    with pytest.raises(grpc.RpcError) as raised:
        worker.stub.Initialize(request, timeout=DEADLINE_SECONDS)
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert proc_number(worker.process.pid, "status", "VmHWM") - before_kib < 8 * 1024


def test_refusal_reaches_a_caller_that_is_still_sending(start_worker):
    address = start_worker().address
    codes = {get_state(address, "wrong", bytes(MIB)) for _ in range(300)}
    assert codes == {grpc.StatusCode.UNAUTHENTICATED}


def test_callers_that_show_nothing_make_room(start_worker, attach):
    worker = start_worker()
    with ExitStack() as stack:
        waiting = [stack.enter_context(connect(worker)) for _ in range(MAX_WAITING + 1)]
        read_to_the_end(waiting[0])
        settings, headers_of_16_kib = b"\0\0\0\4\0\0\0\0\0", b"\0\x40\0\1\0\0\0\0\1"
        waiting[-1].sendall(PREFACE + settings + headers_of_16_kib + bytes(10_000))
        read_to_the_end(waiting[-1])
        assert answer(attach([worker])).tokens


@pytest.mark.parametrize("length", [126, 127, 255, 1024])
def test_token_of_any_length_must_match_exactly(build_dir, tmp_path, length):
    token = (TOKEN * 50)[:length]
    (tmp_path / "token").write_text(token)
    with RemoteWorker(build_dir, "--token-file", tmp_path / "token") as worker:
        for wrong in (token[:-1], token[:-1] + "!", token + "0"):
            assert get_state(worker.address, wrong) == grpc.StatusCode.UNAUTHENTICATED
        assert get_state(worker.address, token) == grpc.StatusCode.OK


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "localhost"])
def test_worker_on_any_form_of_address_is_reached(start_worker, host):
    port = start_worker(listen=f"{host}:0").address.rpartition(":")[2]
    assert get_state(f"127.0.0.1:{port}", TOKEN) == grpc.StatusCode.OK

"""Cuts a worker's link in the middle of some streams. test_partition.py runs this as a program,
in a network namespace of its own: the scheduler is there, on a bridge, and each worker is in a
further namespace."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.remote_worker import RemoteWorker, worker_pb, write_token
from tests.e2e.server import Server, wait_for

NUM_STREAMS = 4


def ip(command: str, launcher: tuple[str, ...] = ()) -> None:
    subprocess.run([*launcher, "ip", *command.split()], check=True)


@contextmanager
def host(rank: int) -> Iterator[tuple[str, ...]]:
    """A namespace at the far end of `linkRANK`. Yields the command that runs a program in it."""
    command = ["unshare", "--net", "sh", "-c", "echo; read nothing"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        assert holder.stdout.readline()
        launcher = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        ip(f"link add link{rank} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set link{rank} master bridge0 up")
        ip(f"address add 192.0.2.{10 + rank}/24 dev eth0", launcher)
        ip("link set eth0 up", launcher)
        ip("link set lo up", launcher)
        yield launcher


def send_old_messages(worker: RemoteWorker, epoch: int) -> None:
    """As its own scheduler would have, were they held up on the way until now."""
    before = worker.state()
    assert before.num_sequences == NUM_STREAMS
    options = {"metadata": worker.as_its_scheduler(epoch), "timeout": DEADLINE_SECONDS}
    release = worker_pb.FinishAndReleaseRequest(epoch=epoch, sequences=range(1000))
    step = worker_pb.StepRequest(epoch=epoch, step=before.last_step + 1)
    for send in (
        lambda: worker.stub.FinishAndRelease(release, **options),
        lambda: list(worker.stub.Step(iter([step]), **options)),
        lambda: worker.stub.Connect(worker_pb.ConnectRequest(epoch=epoch), **options),
        lambda: worker.stub.Sleep(worker_pb.SleepRequest(epoch=epoch), **options),
    ):
        try:
            send()
        except grpc.RpcError as error:
            assert f", not {epoch}" in error.details(), error
        else:
            raise AssertionError("a message from the old epoch was obeyed")
    assert worker.state().num_sequences == NUM_STREAMS


def cut_and_restore(server: Server, workers: list[RemoteWorker]) -> None:
    expected = undisturbed(server, NUM_STREAMS)
    old_epoch = server.wait_until_idle()["epoch"]
    with live_streams(server, NUM_STREAMS) as choices:
        ip("link set link1 nomaster")  # Packets vanish, and neither end is told.
        wait_for(lambda: server.get("/ready").status == 503, "the cut to be noticed")
        workers[0].wait_until_empty()
        ip("link set link1 master bridge0")
        server.wait_for_epoch(after=old_epoch)
    assert choices == expected

    with live_streams(server, NUM_STREAMS) as choices:
        epoch = server.status()["epoch"]
        for worker in workers:
            send_old_messages(worker, old_epoch)
    assert choices == expected
    assert server.wait_until_idle()["epoch"] == epoch


def main(build_dir: Path, model: Path) -> None:
    links = subprocess.check_output(["ip", "-oneline", "address"], text=True)
    assert not links, "this must run in a new network namespace"
    ip("link set lo up")
    ip("link add bridge0 type bridge")
    ip("address add 192.0.2.1/24 dev bridge0")
    ip("link set bridge0 up")
    with ExitStack() as stack:
        token = write_token(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        workers = []
        for rank in range(2):
            launcher = stack.enter_context(host(rank))
            listen = f"192.0.2.{10 + rank}:7000"
            worker = RemoteWorker(
                build_dir, "--token-file", token, listen=listen, launcher=launcher
            )
            workers.append(stack.enter_context(worker))
        addresses = ",".join(worker.address for worker in workers)
        flags = ("--workers", addresses, "--worker-token-file", token, "--step-timeout", 2)
        sizes = ("--threads", 1, "--kv-cache-tokens", POOL_TOKENS)
        cut_and_restore(stack.enter_context(Server(build_dir, model, *flags, *sizes)), workers)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""A cgroup counts the kernel's socket buffers too, and the plan leaves room for all of them."""

import re
import resource
from contextlib import ExitStack, suppress

import pytest

from tests.deploy.cgroup import memory_cgroup, why_no_cgroups
from tests.e2e import raw_grpc
from tests.e2e.bystander import Bystander
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import pb
from tests.e2e.raw_http import COMPLETIONS, RawConnection, head
from tests.e2e.server import KIB, MIB, Server, wait_for

SERVICE = "/cistern.v1.InferenceService/"


@pytest.fixture(autouse=True)
def cgroups_and_files():
    if reason := why_no_cgroups():
        pytest.skip(reason)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


def stall_over_http(server, is_upload):
    """Sends more than the server reads. Unless it uploads, it also leaves long replies unread."""
    connection = RawConnection(server, small_buffer=True)
    data = head("GET", "/tokenizer_info", "X-Padding: " + "x" * KIB) * 256
    if is_upload:
        data = head("POST", COMPLETIONS, f"Content-Length: {MIB}") + bytes(256 * KIB)
    connection.socket.setblocking(False)
    with suppress(BlockingIOError):
        connection.socket.send(data)
    return connection


def stall_over_grpc(server):
    """Leaves a long reply unread, and a long message unfinished."""
    connection = raw_grpc.RawConnection(server.grpc_address, small_buffer=True)
    upload = connection.open(SERVICE + "Generate")
    connection.send(upload, raw_grpc.framed(bytes(MIB))[: connection.server_window])
    request = pb.TokenizeRequest(text="\1" * 50_000).SerializeToString()
    connection.send(connection.open(SERVICE + "Tokenize"), raw_grpc.framed(request), end=True)
    return connection


@pytest.mark.parametrize("limit_mib", [400, 1024])
def test_every_allowed_connection_stalls_and_nothing_is_killed(
    build_dir, model_dir, limit_mib, record_property
):
    flags = ("--threads", 1, "--stall-timeout", 2 * int(DEADLINE_SECONDS))
    flags += ("--chat-template", "{{ messages }}" + "\1" * 30_000)
    with (
        memory_cgroup(limit_mib * MIB) as group,
        Server(build_dir, model_dir, *flags, launcher=group.launcher) as server,
    ):
        limits = re.search(r"(\d+) HTTP connections, \d+ gRPC calls on (\d+)", server.output())
        num_http, num_grpc = map(int, limits.groups())
        planned = server.metrics()("memory_planned_bytes")
        assert planned > 0.85 * limit_mib * MIB
        with ExitStack() as stalled, Bystander(server):
            for _ in range(num_grpc - 1):
                stalled.enter_context(stall_over_grpc(server))
            for index in range(num_http):
                stalled.enter_context(stall_over_http(server, is_upload=index % 4 == 0))
            readings = []

            def has_settled():
                readings.append(group.kernel_bytes())
                return len(readings) > 40 and max(readings[-20:]) < 1.01 * max(readings[:-20])

            wait_for(has_settled, "the buffers to fill")
        figures = {"http": num_http, "grpc": num_grpc, "planned_mib": planned / MIB}
        figures |= {"kernel_mib": max(readings) / MIB, "rss_mib": server.peak_rss_bytes() / MIB}
        record_property("figures", figures)
        # Version 1 counts TCP's buffers apart from the limit, and so does not kill for them.
        assert num_http * 16 * KIB < max(readings) <= limit_mib * MIB - planned, figures
        assert server.peak_rss_bytes() <= planned
        server.wait_until_idle()
        assert server.metrics()("worker_restarts_total") == 0

"""Models and servers for the end-to-end tests.

The tests of one file share a server, but files do not. Which files run before another in the same
process differs from run to run, and so would the server's cache, counters and log.
"""

from contextlib import ExitStack

import pytest

from tests.e2e.commands import run_cistern
from tests.e2e.credentials import Secrets
from tests.e2e.cuda_server import CUDA_MODEL, CudaServer
from tests.e2e.models import TinyModel
from tests.e2e.remote_worker import RemoteWorker, write_token
from tests.e2e.server import Server


@pytest.fixture(scope="session")
def tiny_model_dir(tmp_path_factory):
    return TinyModel().write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tiny_server(build_dir, tiny_model_dir):
    """Shared: leave it awake. Its pool holds one context, so one request can need all of it."""
    flags = ("--served-model-name", "tiny", "--kv-cache-tokens", TinyModel.context, "--threads", 1)
    with Server(build_dir, tiny_model_dir, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def real_server(build_dir, real_model_dir):
    """Shared, and slow to fill: use wait_until_idle rather than wait_until_clean."""
    flags = ("--served-model-name", "real", "--kv-cache-tokens", 4096)
    with Server(build_dir, real_model_dir, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture
def serve(build_dir, tiny_model_dir, tmp_path_factory):
    """serve(*flags, model=...) starts a server that lasts until the end of the test.

    `model` is a folder or a TinyModel. Unless the flags say otherwise the server has one thread,
    and a pool of 2,048 tokens.
    """
    with ExitStack() as servers:

        def start(*flags, model=tiny_model_dir, **options):
            if isinstance(model, TinyModel):
                model = model.write(tmp_path_factory.mktemp("model"))
            if "--threads" not in flags:
                flags += ("--threads", 1)
            if "--kv-cache-tokens" not in flags and "--memory" not in flags:
                flags += ("--kv-cache-tokens", TinyModel.context)
            return servers.enter_context(Server(build_dir, model, *flags, **options))

        yield start


@pytest.fixture
def token(tmp_path):
    return write_token(tmp_path)


@pytest.fixture
def start_worker(build_dir, token):
    """start_worker(*flags, listen=...) lasts until the end of the test, and asks for `token`."""
    with ExitStack() as workers:

        def start(*flags, **options):
            worker = RemoteWorker(build_dir, "--token-file", token, *flags, **options)
            return workers.enter_context(worker)

        yield start


@pytest.fixture
def attach(serve, token):
    """attach(workers, *flags, model=...) is `serve` for workers or their addresses."""

    def start(workers, *flags, **options):
        addresses = ",".join(getattr(worker, "address", worker) for worker in workers)
        return serve("--workers", addresses, "--worker-token-file", token, *flags, **options)

    return start


@pytest.fixture(scope="session")
def cuda_model_dir(build_dir, tmp_path_factory):
    """Skips its tests if there is no CUDA worker to run it."""
    if not (build_dir / "bin" / "cistern-worker-cuda").exists():
        pytest.skip("cistern-worker-cuda was not built, as CMake found no CUDA 13 toolkit")
    assert (build_dir / "gpusim" / "libcudart.so.13").exists(), "the target gpusim was not built"
    return CUDA_MODEL.write(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="module")
def cuda_server(build_dir, cuda_model_dir):
    """On the simulator, with graphs. Shared: leave it awake."""
    with CudaServer(build_dir, cuda_model_dir) as server:
        yield server


@pytest.fixture
def serve_cuda(build_dir, cuda_model_dir):
    """serve_cuda(*flags, model=..., **controls) starts a CudaServer for the rest of the test."""
    with ExitStack() as servers:

        def start(*flags, model=cuda_model_dir, **controls):
            return servers.enter_context(CudaServer(build_dir, model, *flags, **controls))

        yield start


@pytest.fixture
def refusal(build_dir):
    """refusal(*arguments) runs `cistern serve`, expects `status`, and returns stderr."""

    def run(*arguments, status=1, env=None):
        words = [str(word) for word in arguments]
        for flag, default in (("--grpc-port", "0"), ("--http-port", "0"), ("--device", "cpu")):
            if flag not in words:
                words += [flag, default]
        # A worker that outlived the scheduler would hold the pipes open, and time this out.
        return run_cistern(build_dir, "serve", *words, status=status, env=env).stderr

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Adds to the report of a failed test the log of each server that it may have used."""
    shared = list(Server.running)
    try:
        return (yield)
    except BaseException:
        for server in Server.running:
            if server in item.funcargs.values() or server not in shared:
                item.add_report_section("call", f"log of {server.flags}", server.log_tail())
        raise

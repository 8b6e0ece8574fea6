"""How the server ends when its GPU is missing, too small or failing."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY
from tests.e2e.cuda_server import cuda_flags, cuda_prompt, simulator_env
from tests.e2e.server import MIB, wait_for


@pytest.fixture
def refused(refusal, build_dir, cuda_model_dir):
    """refused(*flags, **controls) is the only line of a server that exits with 1 and no orphan."""

    def run(*flags, model=cuda_model_dir, **controls):
        stderr = refusal(model, *cuda_flags(*flags), env=simulator_env(build_dir, **controls))
        assert stderr.count("\n") == 1, stderr
        print(stderr, end="")
        return stderr.rstrip()

    return run


def test_no_gpu(refused):
    assert refused(devices=0) == "cistern: --device cuda: no GPU is visible"


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
def test_no_driver_with_the_real_libraries(refusal, serve, cuda_model_dir):
    stderr = refusal(cuda_model_dir, "--device", "cuda")
    assert stderr == "cistern: --device cuda: no NVIDIA driver is installed\n"
    server = serve("--device", "auto", model=cuda_model_dir)
    wait_for(lambda: "chose the CPU, as no NVIDIA driver" in server.log(), "the reason")


def test_library_that_cannot_be_loaded(refusal, cuda_model_dir, tmp_path):
    (tmp_path / "libcudart.so.13").write_text("")
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    (line,) = refusal(cuda_model_dir, "--device", "cuda", env=env).splitlines()
    assert "libcudart.so.13" in line


def test_model_that_the_kernels_cannot_run(refused, tiny_model_dir):
    assert "this model's are of 16" in refused(model=tiny_model_dir)


def test_budget_over_what_is_free(refused):
    assert "over the 2048.0 MiB" in refused("--gpu-memory", "3GiB", memory=2048 * MIB)


def test_gpu_that_is_too_small(refused, serve_cuda):
    assert "The smallest budget that works is --gpu-memory" in refused(memory=64 * MIB)
    server = serve_cuda("--device", "auto", memory=64 * MIB)
    wait_for(lambda: " warning the GPU is not used" in server.log(), "the warning")
    assert server.status()["workers"][0]["device"] == "cpu"


def test_libraries_that_take_more_than_was_planned(refused):
    assert "raise --gpu-library-memory" in refused("--gpu-library-memory", "1KiB")


def test_libraries_that_take_more_of_the_host_than_was_planned(refused):
    assert "raise --host-library-memory" in refused("--host-library-memory", "1KiB")


@pytest.mark.parametrize("driver_says_whose", [True, False])
def test_neighbour_that_takes_memory_during_start_up(serve_cuda, driver_says_whose):
    controls = {} if driver_says_whose else {"fail": "nvmlInit_v2:1+"}
    server = serve_cuda("--gpu-library-memory", "64MiB", neighbour=500 * MIB, **controls)
    assert len(server.client.generate("a", max_tokens=2, **GREEDY).tokens) == 2
    taken = wait_for(
        lambda: re.search(r"libraries took (\d+) MiB on the GPU", server.log()), "the log"
    )
    assert (int(taken[1]) < 64) == driver_says_whose
    if not driver_says_whose:
        wait_for(lambda: "unless it was another process" in server.log(), "the warning")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("cuMemAddressReserve:1", "reserving the arena"),
        ("cudaLaunchKernel:1", "launching a kernel"),
    ],
    ids=["no virtual memory", "no kernel"],
)
def test_gpu_that_opens_but_does_not_work_is_not_chosen(serve_cuda, call, cause):
    server = serve_cuda("--device", "auto", fail=call)
    wait_for(lambda: f"chose the CPU, as {cause}" in server.log(), "the reason")
    assert server.status()["workers"][0]["device"] == "cpu"


def test_nccl_that_is_too_old(refused):
    line = refused("--tensor-parallel-size", 2, devices=2, nccl_version=22605)
    assert "needs NCCL 2.28 or later: this one is 2.26" in line


@pytest.mark.parametrize("fault", ["first-gemm", "first-gemm-columns"])
def test_batch_invariance_takes_the_next_matmul_if_the_first_will_not_do(serve_cuda, fault):
    server = serve_cuda("--batch-invariant", "--no-prefix-cache", **{"break": fault})
    request = (cuda_prompt(12, seed=1), {"max_tokens": 3, "logprobs": 2, **GREEDY})
    alone = server.client.generate(request[0], **request[1])
    assert server.run_together([request, request]) == [[alone], [alone]]


def test_matmuls_that_depend_on_the_batch(refused):
    assert "--batch-invariant cannot be kept" in refused("--batch-invariant", **{"break": "gemm"})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("cudaGetDeviceProperties:1", "describing the GPU"),
        ("cublasLtCreate:1", "starting cuBLAS"),
        ("cuMemCreate:2", "the GPU refused the worker"),
        ("cuMemMap:1", "the GPU refused the worker"),
        ("cuMemMap:2", "the GPU refused the worker"),
        ("cudaHostAlloc:1", "pinning host memory"),
        ("cudaMemcpyAsync:12", "copying to the GPU"),
        ("cudaLaunchKernel:20", "launching"),
        ("cublasLtMatmul:3", "running a matmul"),
        ("cudaStreamEndCapture:1", "--enforce-eager"),
        ("cudaGraphInstantiateWithFlags:2", "--enforce-eager"),
    ],
    ids=lambda value: value if ":" in value else "",
)
def test_failure_at_start_up(refused, call, cause):
    assert cause in refused(fail=call)


def test_local_worker_leaves_a_late_scheduler_time_to_read_why_it_failed(
    refusal, build_dir, cuda_model_dir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    command = [build_dir / "bin" / "cistern-worker-cuda", "--listen", "unix:socket"]
    flags = cuda_flags("--workers", "unix:socket", "--gpu-memory", "4GiB", "--kv-cache-tokens", 256)
    with subprocess.Popen(command, env=simulator_env(build_dir, fail="cuMemMap:1")) as worker:
        try:
            wait_for(Path("socket").exists, "the socket")
            began = time.monotonic()
            assert "the GPU refused the worker" in refusal(cuda_model_dir, *flags)
            assert worker.wait(DEADLINE_SECONDS) == 1
            assert time.monotonic() - began >= 5
        finally:
            worker.kill()


@pytest.mark.parametrize(
    ("flags", "call", "cause"),
    [
        ((), "cudaGraphLaunch:8", "launching a graph"),
        (("--enforce-eager",), "cudaLaunchKernel:400", "launching"),
        (("--enforce-eager", "--batch-invariant"), "cublasLtMatmul:200", "running a matmul"),
    ],
    ids=["graph", "eager", "cuBLAS"],
)
def test_failure_in_a_step_restarts_the_worker(serve_cuda, flags, call, cause):
    server = serve_cuda(*flags, fail=call)
    assert len(server.client.generate("a", max_tokens=20, **GREEDY).tokens) == 20
    assert server.metrics()("worker_restarts_total") > 0
    assert "other hardware" not in server.log()
    wait_for(lambda: re.search(f"the workers failed .*{cause}", server.log()), "the cause")

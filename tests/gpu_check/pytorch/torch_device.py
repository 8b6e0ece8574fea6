"""PyTorch on the GPU under test, or on the CPU in simulation: opening it, graphs and timing."""

import statistics
import time
from collections.abc import Callable

import torch

from tests.gpu_check.machine import Machine
from tests.gpu_check.results import Unavailable

Work = Callable[[], object]


def open_device(machine: Machine) -> str:
    if machine.simulated:
        torch.set_num_threads(1)
        return "cpu"
    if not torch.cuda.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} cannot use the GPU")
    # Graphs cannot be recorded on the default stream, and libraries keep their state by stream.
    # So everything runs on one other stream.
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())
    return "cuda"


def recorded(work: Work, device: str) -> Work:
    """Runs `work` once, and returns its CUDA graph's replay. On the CPU it returns `work`."""
    work()  # Compiling, tuning and planning cannot happen during a recording.
    if device == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
        work()

    def replay(_: Work = work) -> None:  # `work` keeps the graph's inputs alive.
        graph.replay()

    return replay


def seconds_of(work: Work, device: str, repeats: int = 1) -> float:
    """The mean of `repeats` runs, with no wait between them."""
    wait = getattr(torch, device).synchronize
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - began) / repeats


def steady_seconds(work: Work, device: str, round_seconds: float) -> float:
    """The median of three rounds, each of which repeats `work` for about `round_seconds`."""
    repeats = max(1, round(round_seconds / seconds_of(work, device)))
    return statistics.median(seconds_of(work, device, repeats) for _ in range(3))

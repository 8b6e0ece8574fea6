"""Tensor parallelism through NCCL."""

import sys
from collections.abc import Iterator

from tests.e2e.models import random_tokens
from tests.gpu_check.checks.accuracy import score_ragged_prompts, with_heads
from tests.gpu_check.checks.memory import check_device_memory
from tests.gpu_check.checks.same_bits import compare_bits
from tests.gpu_check.machine import Machine, output_of
from tests.gpu_check.pytorch.reference import compare
from tests.gpu_check.results import Check
from tests.gpu_check.serving import GpuServer


def run_two_gpus(machine: Machine) -> Iterator[Check]:
    load_nccl = "import ctypes; ctypes.CDLL('libnccl.so.2')"
    output_of(sys.executable, "-c", load_nccl, env=machine.env(both_gpus=True))

    # Neither the KV heads nor the vocabulary divide evenly.
    model = with_heads(machine, *machine.pick((9, 3, 128), toy=(3, 3, 64)))
    folder = model.write(machine.scratch / "model")
    flags = ("--tensor-parallel-size", 2, "--kv-cache-tokens", 2 * model.context)
    prompt = random_tokens(machine.pick(300, toy=9), 0, model.vocab_size)
    fields = {"max_tokens": machine.pick(100, toy=3), "seed": 0, "ignore_eos": True, "logprobs": 5}

    others_bytes = [machine.used_bytes(None, rank) for rank in range(2)]
    with GpuServer(machine, folder, *flags, "--no-prefix-cache").planned() as server:

        def held_bytes() -> list[int]:
            pids = [row["pid"] for row in server.wait_until_idle()["workers"]]
            return [machine.used_bytes(pids[rank], rank) - others_bytes[rank] for rank in range(2)]

        at_ready = held_bytes()
        scored = score_ragged_prompts(machine, server, model)
        expected = [server.client.generate(prompt, **fields)]
        for rank, samples in enumerate(zip(at_ready, held_bytes())):
            plan = server.plan["devices"][rank]
            yield check_device_memory(f"memory of rank {rank}", machine, plan, samples)

        server.client.sleep()
        server.client.wake()
        yield compare_bits("after sleep", expected, [server.client.generate(prompt, **fields)])
        survivor = server.generate_despite_kill(prompt, **fields)
        yield compare_bits("after a rank is killed", expected, [survivor])

    with GpuServer(machine, folder, *flags, "--enforce-eager") as server:
        yield compare_bits("without graphs", expected, [server.client.generate(prompt, **fields)])
    yield compare("logprobs", machine, folder, model.dtype, scored)

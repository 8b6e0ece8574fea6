"""A server runs the weights that it started with, and its identity names just those."""

import json
import os
import shutil
import subprocess

import grpc
import pytest

from tests.e2e.checkpoints import convert_to_torch
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY, error_of, pb
from tests.e2e.cuda_server import CUDA_MODEL
from tests.e2e.models import TinyModel, write_json
from tests.e2e.ports import reserve_address
from tests.e2e.server import MIB, proc_number, suspend, wait_for, workers_of

# These rows lie between the samples that a quick look at the file takes.
TOKENS = list(range(400, 410))
OTHER_WEIGHTS = "is not the model that the scheduler has"


def write_tuned(model, folder):
    """Writes the model with ten rows of its embedding changed."""
    weights = model.weights()
    weights["model.embed_tokens.weight"][TOKENS] *= -1
    return model.write(folder, weights)


def answer(server):
    return server.client.generate(TOKENS, max_tokens=4, **GREEDY)


def identity(server):
    value = server.client.inference.GetModelInfo(pb.GetModelInfoRequest()).identity
    assert len(value) == 16
    return value


def assert_gives_up(server):
    server.expected_exit = 1
    server.process.wait(30)
    assert OTHER_WEIGHTS in server.log().splitlines()[-1]
    assert "the workers are back" not in server.log()


@pytest.mark.parametrize("ranks", [1, 2])
def test_request_is_never_finished_with_other_weights(serve, tmp_path, ranks):
    flags = ("--tensor-parallel-size", ranks, "--recovery-timeout", 0.3)
    server = serve(*flags, model=TinyModel().write(tmp_path))
    write_tuned(TinyModel(), tmp_path)
    with server.frozen():
        call = server.client.start(TOKENS, max_tokens=4)
        server.wait_for_requests(1)
        server.workers()[-1].kill()
    assert error_of(call).code() == grpc.StatusCode.UNAVAILABLE
    assert_gives_up(server)


def test_gpu_has_the_same_identity_and_refuses_other_weights(serve, serve_cuda, tmp_path):
    server = serve_cuda("--recovery-timeout", 0.1, model=CUDA_MODEL.write(tmp_path))
    on_gpu, on_cpu = identity(server), identity(serve(model=tmp_path))
    write_tuned(CUDA_MODEL, tmp_path)
    server.workers()[0].kill()
    assert_gives_up(server)
    assert on_gpu == on_cpu


def test_a_parser_is_part_of_the_identity_only_if_it_changes_answers(serve):
    plain = identity(serve())
    assert identity(serve("--tool-call-parser", "hermes", "--reasoning-parser", "none")) == plain
    assert identity(serve("--tool-call-parser", "none")) != plain
    assert identity(serve("--reasoning-parser", "qwen3")) != plain


def test_server_recovers_once_the_old_weights_are_back(serve, tmp_path):
    server = serve(model=TinyModel().write(tmp_path))
    before = answer(server)
    write_tuned(TinyModel(), tmp_path)
    server.workers()[0].kill()
    wait_for(lambda: "epoch=2" in server.log() or OTHER_WEIGHTS in server.log(), "an attempt")
    TinyModel().write(tmp_path)
    assert answer(server) == before


def test_remote_rank_that_comes_back_with_other_weights_is_refused(start_worker, attach, tmp_path):
    workers = [start_worker(listen=reserve_address()) for _ in range(2)]
    server = attach(workers, model=TinyModel().write(tmp_path))
    before = answer(server)
    write_tuned(TinyModel(), tmp_path)  # The rows are rank 0's.

    def replace_worker(rank):
        workers[rank].process.kill()
        workers[rank].process.wait()
        start_worker(listen=workers[rank].address)

    replace_worker(1)
    server.wait_for_epoch(after=1)
    assert answer(server) == before, "the rank that lived must keep its weights"
    replace_worker(0)
    wait_for(lambda: OTHER_WEIGHTS in server.log(), "the refusal", seconds=30)
    assert server.get("/ready").status == 503


def test_remote_rank_whose_copy_differs_is_refused(start_worker, refusal, token, tmp_path):
    ours = TinyModel().write(tmp_path / "ours")
    worker = start_worker("--model", write_tuned(TinyModel(), tmp_path / "tuned"))
    message = refusal(ours, "--workers", worker.address, "--worker-token-file", token)
    assert f"rank 0 at {worker.address}: what it loaded {OTHER_WEIGHTS}" in message


def test_remote_worker_loads_again_for_a_scheduler_with_new_files(
    start_worker, attach, serve, tmp_path
):
    worker = start_worker()
    attach([worker], model=TinyModel().write(tmp_path)).stop()
    write_tuned(TinyModel(), tmp_path)
    remote, local = attach([worker], model=tmp_path), serve(model=tmp_path)
    assert answer(remote) == answer(local)
    assert identity(remote) == identity(local)


def suspend_worker_while_it_loads(scheduler):
    """Returns it, if it was caught after the table's first rows and before the head's."""
    (worker,) = wait_for(lambda: workers_of(scheduler.pid), "the worker")
    while proc_number(worker.pid, "io", "rchar") < 6 * MIB:
        assert scheduler.poll() is None
    suspend(worker.pid)
    return worker if proc_number(worker.pid, "io", "rchar") < 60 * MIB else None


def clear_rows(folder, tensor, row_bytes):
    """Overwrites ten rows of the tensor, in place."""
    with (folder / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header[tensor]["data_offsets"][0] + TOKENS[0] * row_bytes, os.SEEK_CUR)
        file.write(bytes(len(TOKENS) * row_bytes))


def test_file_that_changes_while_it_is_loaded_is_refused(build_dir, tmp_path):
    model = TinyModel(vocab_size=128_000, hidden_size=256, layers=1)  # Two tensors of 62 MiB.
    folder = model.write(tmp_path)
    command = ["nice", "-19", build_dir / "bin" / "cistern", "serve", folder, "--device=cpu"]
    command += ["--threads=1", "--grpc-port=0", "--http-port=0", "--kv-cache-tokens=256"]
    for _ in range(20):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as scheduler:
            try:
                if worker := suspend_worker_while_it_loads(scheduler):
                    clear_rows(folder, "model.embed_tokens.weight", row_bytes=512)
                    clear_rows(folder, "lm_head.weight", row_bytes=512)
                    worker.resume()
                    ending = next(
                        line
                        for line in scheduler.stdout
                        if line.startswith(("Serving", "cistern:"))
                    )
                    assert "a file changed while it was read" in ending
                    assert scheduler.wait(DEADLINE_SECONDS) == 1
                    return
            finally:
                scheduler.kill()
    pytest.fail("the worker was never caught loading")


def test_identity_ignores_the_folder_the_files_and_the_ranks(serve, tmp_path):
    model = TinyModel(family="qwen2", tied=True)
    moved = convert_to_torch(model.write(tmp_path), tied=True)
    config = json.loads((moved / "config.json").read_text())
    config |= {"_name_or_path": str(moved), "transformers_version": "5.0.0"}
    (moved / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    flags = ("--tensor-parallel-size", 3, "--threads", 2, "--served-model-name", "other")
    assert identity(serve(*flags, model=moved)) == identity(serve(model=model))


def test_identity_changes_with_all_that_decides_an_answer(serve, tmp_path):
    def append_space(path):
        path.write_text(path.read_text() + " ")

    changes = {
        "nothing": lambda folder: None,
        "weights": lambda folder: write_tuned(TinyModel(), folder),
        "config": TinyModel(config={"rms_norm_eps": 1e-3}).write,
        "generation": TinyModel(generation_config={"top_k": 3}).write,
        "tokenizer": lambda folder: append_space(folder / "tokenizer.json"),
        "tokenizer_config": lambda folder: append_space(folder / "tokenizer_config.json"),
        "special_tokens": lambda folder: write_json(
            folder / "special_tokens_map.json", {"bos_token": "<|endoftext|>"}
        ),
        "added_tokens": lambda folder: write_json(
            folder / "added_tokens.json", {"<|im_end|>": 258}
        ),
        "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    }
    seen, original = {}, TinyModel().write(tmp_path / "original")
    for name, change in changes.items():
        change(shutil.copytree(original, tmp_path / name))
        server = serve(model=tmp_path / name)
        assert seen.setdefault(identity(server), name) == name
        server.stop()

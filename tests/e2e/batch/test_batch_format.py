"""Output that a release wrote resumes in every later one. Add to `released/`, and change none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.e2e.batch.jobs import answers

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def fixed_model(tmp_path):
    """The same bytes for ever, so it shares no code with the other tests' models."""
    folder = shutil.copytree(RELEASED / "model", tmp_path / "model")
    size = json.loads((folder / "config.json").read_text())["hidden_size"]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    matrices = [
        "embed_tokens",
        *(f"layers.0.self_attn.{name}_proj" for name in "qkvo"),
        *(f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
    ]
    weights = {name: np.ones(size) for name in norms}
    for index, name in enumerate(matrices):
        values = np.arange(size * size) ** 2 * (index + 1) % 61 - 30
        weights[name] = values.reshape(size, size) / 256
    tensors = {f"model.{name}.weight": each.astype(np.float32) for name, each in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


FLAGS = ("--max-tokens", 6, "--temperature", 0.7)


@pytest.mark.parametrize(("version", "encoding"), [(1, None), (2, None), (1, "UTF-16LE")])
@pytest.mark.parametrize("extension", ["jsonl", "txt"])
def test_released_output_resumes(make_job, fixed_model, extension, version, encoding):
    job = make_job(model=fixed_model, name=f"in.{extension}")
    shutil.copy(RELEASED / f"1.{extension}", job.input)
    if encoding:
        job.input.write_bytes(job.input.read_bytes().decode().encode(encoding))
    *kept, last = (RELEASED / f"{version}.{extension}.out").read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(kept) + last[:90])
    log = job.run(*FLAGS, *(["--encoding", encoding] if encoding else []), status=3)
    assert f"Resuming after row {len(kept)}." in log
    assert job.output.read_bytes().startswith(b"".join(kept))
    assert job.rows()[-1]["id"] == json.loads(last)["id"]
    assert answers(job.rows())[-1] == answers([json.loads(last)])[0]


def test_released_output_resumes_past_an_item_that_must_now_be_mended(make_job, fixed_model):
    job = make_job(model=fixed_model, name="in.json")
    broken = (RELEASED / "1.json").read_text()
    *kept, last = (RELEASED / "1.json.out").read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(kept))
    job.input.write_text(broken)
    assert "mend it near line 3" in job.run(*FLAGS, status=1)
    job.input.write_text(broken.replace('a" b', "a b"))
    assert "edited, the first at line 3, item 2" in job.run(*FLAGS, status=3)
    assert job.output.read_bytes().startswith(b"".join(kept))
    assert answers(job.rows()) == answers(map(json.loads, [*kept, last]))


def test_version_1_is_checked_by_its_sample_of_the_weights_on_a_server_too(
    make_job, serve, fixed_model, tiny_server
):
    job = make_job(server=serve("--kv-cache-tokens", 64, model=fixed_model))
    shutil.copy(RELEASED / "1.jsonl", job.input)
    first = (RELEASED / "1.jsonl.out").read_bytes().splitlines(keepends=True)[0]
    job.output.write_bytes(first)
    assert "another model" in make_job(server=tiny_server).run(*FLAGS, status=1)
    log = job.run(*FLAGS, status=3)
    assert "Resuming after row 1." in log
    assert "only samples of the weights" in log

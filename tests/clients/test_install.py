"""The package as users get it: installed by pip outside the checkout, beside an installed server.

These tests fetch its dependencies from the package index.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.clients.programs import PACKAGE
from tests.conftest import REAL_MODEL, REPOSITORY
from tests.e2e.server import Server

PROJECT = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
OLDEST = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]

BATCHES = [["The capital of France is", "Water boils at"], ["A cistern is"]]
EXAMPLE = f"""
import json
import cistern

batches = {BATCHES}
save = lambda results: print(json.dumps(results))

with cistern.pipeline("{REAL_MODEL}", memory="1GiB") as pipe:
    for batch in batches:
        save(pipe(batch, max_tokens=64))
    save([pipe.chat("What is the capital of France?", temperature=0, max_tokens=12)])
    save([pipe.score("The sky is blue."), pipe.status(), *pipe.stream("a", max_tokens=1)])
"""

BOTH_CLIENTS = """
import asyncio, sys, cistern

async def main():
    batch, options = ["a"] * 200, dict(max_tokens=4, seed=1)
    async with cistern.aio.connect(sys.argv[1]) as client:
        with cistern.connect(sys.argv[1]) as other:
            calls = client(batch, **options), asyncio.to_thread(other, batch, **options)
            first, second = await asyncio.gather(*calls)
        tools = [{"type": "function", "function": {"name": "f", "parameters": "[]"}}]
        try:
            await client.chat("a", tools=tools, tool_choice="required")
        except cistern.InvalidRequestError as error:
            print(error.field, first == second)

asyncio.run(main())
"""


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, python=sys.executable):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree's client and protos, committed here or not."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("clients", "proto"):
        shutil.copytree(REPOSITORY / name, folder / name)
    shutil.copy(REPOSITORY / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit -m test", "clean -dxf"):
        run(*git, *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def user_env(build_dir, real_model_dir, tmp_path_factory):
    """The environment of someone with Cistern installed, and the model in their cache."""
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build_dir, "--prefix", prefix, "--component", "base")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return env | {"PATH": f"{prefix / 'bin'}:{os.defpath}", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def python(tmp_path):
    """That of a new, empty environment."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv/bin/python"


def check_example(python, env, folder):
    *saved, (answer,), (score, status, chunk) = map(
        json.loads, run(python, "-c", EXAMPLE, cwd=folder, env=env).splitlines()
    )
    assert [[result["prompt"] for result in batch] for batch in saved] == BATCHES
    for result in (result for batch in saved for result in batch):
        assert len(result["token_ids"]) == 64 or result["finish_reason"] == "stop"
    assert "Paris" in answer["text"]
    assert score["sum"] < 0 and status["state"] == "serving" and len(chunk["token_ids"]) == 1


def test_the_example_runs_from_a_git_url(clone, python, user_env, tmp_path):
    pip(
        "install",
        "--no-compile",
        f"git+{clone.as_uri()}#subdirectory=clients/python",
        python=python,
    )
    check_example(python, user_env, tmp_path)


def test_the_example_runs_from_a_wheel_beside_the_oldest_dependencies(
    clone, python, user_env, tmp_path, program, server
):
    # By way of a source distribution, which is far from the proto.
    build = [sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "--target"]
    run(*build, "sdist", cwd=clone / "clients/python")
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "sdist")
    run(*build, "wheel", cwd=next((tmp_path / "sdist").iterdir()))
    pip("install", "--no-compile", next(tmp_path.glob("*.whl")), *OLDEST, python=python)
    check_example(python, user_env, tmp_path)

    script = program(BOTH_CLIENTS, server.grpc_address, python=python, PYTHONPATH="")
    assert (script.finish(), script.stderr()) == ("tools[0].parameters True\n", "")


def test_the_package_has_the_servers_version(build_dir):
    assert run(build_dir / "bin/cistern", "--version").split() == ["cistern", PROJECT["version"]]


def test_a_programs_own_stubs_load_beside_the_package(program, server, tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{REPOSITORY / 'proto'}"]
    run(*protoc, f"--python_out={tmp_path}", "cistern/v1/inference.proto")
    code = """
        import sys, cistern
        from cistern.v1 import inference_pb2
        print(inference_pb2.Usage(prompt_tokens=3), cistern.connect(sys.argv[1]).info()["name"])
    """
    assert program(code, server.grpc_address).finish().split() == ["prompt_tokens:", "3", "long"]


def manual_examples():
    manual = (REPOSITORY / "docs/clients.md").read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", manual, re.S))


def test_the_manuals_examples_run(program, build_dir, real_model_dir, tmp_path):
    with Server(build_dir, real_model_dir, "--kv-cache-tokens", 1024) as server:
        code = manual_examples().replace("127.0.0.1:50051", server.grpc_address)
        assert program(code, HF_HUB_OFFLINE="1").finish().count("Paris") == 2
    rows = (tmp_path / "results.jsonl").read_text().splitlines()
    assert [json.loads(row)["prompt"] for row in rows] == [*BATCHES[0], *BATCHES[1]]


def test_a_type_checker_accepts_the_manual_and_catches_mistakes(site_dir, tmp_path):
    mistakes = [
        'client("a", max_tokenz=1)',
        'client("a", temperature="hot")',
        'client("a")["txt"]',
        'client(["a"])["text"]',
        'client.chat([{"role": "user", "content": "a"}])[0]',
    ]
    (tmp_path / "manual.py").write_text(manual_examples())
    (tmp_path / "wrong.py").write_text("\n".join(["from manual import client", *mistakes]))
    command = [sys.executable, "-m", "mypy", "--check-untyped-defs", "wrong.py"]
    env = {**os.environ, "PYTHONPATH": str(site_dir)}
    report = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    faulted = set(re.findall(r"^(\S+:\d+): error", report, re.M))
    assert faulted == {f"wrong.py:{2 + number}" for number in range(len(mistakes))}, report

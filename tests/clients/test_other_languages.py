"""The Go and grpcurl examples, which know nothing of Cistern but its proto."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY

DEBIAN_GO_PATH = Path("/usr/share/gocode")
QUESTION = "What is the capital of France?"

# Debian 12 has gRPC-Go 1.33, from before these two names.
NEWER_NAMES = {
    "new_client.go": """package grpc
        func NewClient(target string, options ...DialOption) (*ClientConn, error) {
            return Dial(target, append(options, WithInsecure())...)
        }""",
    "credentials/insecure/insecure.go": """package insecure
        import "google.golang.org/grpc/credentials"
        func NewCredentials() credentials.TransportCredentials { return nil }""",
}


def need(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what}, which ./run test installs")


def answer(server, max_tokens):
    messages = [{"role": "user", "content": QUESTION}]
    body = {"messages": messages, "temperature": 0, "max_tokens": max_tokens}
    return server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]


def write_overlay(grpc_dir, folder):
    """For `go build -overlay`: the files that Debian's gRPC lacks, if it does."""
    replace = {}
    if not (grpc_dir / "credentials/insecure").exists():
        for name, source in NEWER_NAMES.items():
            replace[str(grpc_dir / name)] = str(file := folder / Path(name).name)
            file.write_text(source)
    (overlay := folder / "overlay.json").write_text(json.dumps({"Replace": replace}))
    return overlay


def test_go_example_streams_an_answer(server, build_dir, tmp_path):
    grpc_dir = DEBIAN_GO_PATH / "src/google.golang.org/grpc"
    need(grpc_dir.exists() and shutil.which("go"), "needs Debian's Go and gRPC-Go")
    # Debian's libraries are not modules, so the example goes on a GOPATH, under its module's name.
    example = shutil.copytree(REPOSITORY / "clients/go", tmp_path / "src/example")
    (tmp_path / "proto").symlink_to(REPOSITORY / "proto")
    env = {
        **os.environ,
        "GO111MODULE": "off",
        "GOPATH": f"{tmp_path}:{DEBIAN_GO_PATH}",
        "GOCACHE": str(build_dir / "tools/go-cache"),
    }

    def run(*command):
        return subprocess.check_output(command, cwd=example, env=env, encoding="utf-8")

    assert run("gofmt", "-d", "main.go") == ""
    run("go", "generate")
    run("go", "build", "-overlay", write_overlay(grpc_dir, tmp_path))
    output = subprocess.check_output(
        [example / "example", "-server", server.grpc_address, QUESTION]
    )
    assert output.decode() == answer(server, max_tokens=64) + "\n"


def test_grpcurl_example_generates_scores_and_reads_the_status(server):
    need(shutil.which("grpcurl"), "needs grpcurl from conda-forge, through micromamba")
    command = [REPOSITORY / "clients/grpcurl/example.sh", server.grpc_address]
    output = subprocess.check_output(command, encoding="utf-8")
    *parts, score, status = map(json.loads, re.findall(r"^\{$.*?^\}$", output, re.M | re.S))
    assert "".join(part.get("text", "") for part in parts) == answer(server, max_tokens=16)
    assert score["sum"] == server.client.score("The sky is blue.").sum
    assert status["state"] == "SERVER_STATE_SERVING"

"""A small model for the mock hub, and a client that downloads it with resolve_model_driver."""

import json
import random
import subprocess
from pathlib import Path

from tests.scheduler.hub.mock_hub import MODEL, hash_of

NAME = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHTS = random.Random(1).randbytes(2 << 20)
HASH = hash_of(NAME, WEIGHTS)
SETTINGS = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"",
}
FILES = SETTINGS | {NAME: WEIGHTS}
COMMANDS = {
    "serve": ["--http-port", "0", "--grpc-port", "0"],
    "batch": ["-i", "in.txt", "-o", "out.jsonl", "--max-tokens", "1"],
    "plan": ["--json"],
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(shards)}}).encode()


class Client:
    """Runs the driver in a home folder of its own, with no variable but those given."""

    def __init__(self, driver, home, hub):
        self.driver = driver
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--acme--tiny/blobs"
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, model=MODEL, revision="main", weights=True, env=None, limit=None, **options):
        command = [self.driver, model, revision, "weights" if weights else "no-weights"]
        command = ["prlimit", limit, *command] if limit else command
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        env = self.env | (env or {})
        return subprocess.Popen(command, cwd=self.home, env=env, text=True, **options)

    def finish(self, process, expected_status=0):
        output, self.log = process.communicate()
        assert process.returncode == expected_status, self.log
        return Path(output.strip())

    def resolve(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def error(self, *arguments, **options):
        self.finish(self.start(*arguments, **options), expected_status=1)
        last_line = self.log.splitlines()[-1]
        assert last_line.startswith("error: ")
        return last_line

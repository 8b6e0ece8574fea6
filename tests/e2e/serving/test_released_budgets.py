"""A budget that the last release took still gets at least the context that it got there."""

import json
import subprocess

import pytest

from tests.e2e.models import TinyModel

# The tokens of KV that commit 0cfa2cf plans for the model below.
RELEASED_POOLS = {
    "--memory 150MiB": 5856,
    "--memory 400MiB": 69760,
    "--memory 250MiB --tls": 9728,
    "--memory 1GiB --tls": 1309248,
    "--memory 400MiB --tensor-parallel-size 2": 51200,
    "--memory 400MiB --max-request-bytes 64KiB": 88288,
    "--memory 1GiB --max-request-bytes 16MiB": 1461088,
}
CONTEXT = 131072


@pytest.mark.parametrize("flags", RELEASED_POOLS)
def test_only_grammars_take_from_the_pool_and_never_from_the_context(build_dir, tmp_path, flags):
    TinyModel(context=CONTEXT, vocab_size=32000).write_without_weights(tmp_path)
    command = [build_dir / "bin" / "cistern", "plan", tmp_path, "--json", "--device", "cpu"]
    command += ["--threads", "2", *flags.split()]

    without_grammars = json.loads(subprocess.check_output([*command, "--grammar-memory", "0"]))
    assert without_grammars["kv_cache_tokens"] >= RELEASED_POOLS[flags]
    default = json.loads(subprocess.check_output(command))
    assert default["max_model_len"] >= min(CONTEXT, RELEASED_POOLS[flags])
    if "grammars" not in default["host"]["parts"]:
        assert default["kv_cache_tokens"] >= RELEASED_POOLS[flags]
        assert "no room for grammars" in default["notices"][-1]

"""A budget that the last release took still gets at least the pool that it got there."""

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


@pytest.mark.parametrize("flags", RELEASED_POOLS)
def test_pool_is_no_smaller_than_the_last_releases(build_dir, tmp_path, flags):
    TinyModel(context=131072, vocab_size=32000).write_without_weights(tmp_path)
    command = [build_dir / "bin" / "cistern", "plan", tmp_path, "--json", "--device", "cpu"]
    plan = json.loads(subprocess.check_output([*command, "--threads", "2", *flags.split()]))
    assert plan["kv_cache_tokens"] >= RELEASED_POOLS[flags]

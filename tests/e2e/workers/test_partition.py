"""Workers on other hosts, as far as one machine's network namespaces can make them."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY
from tests.e2e.choices import DEADLINE_SECONDS

# The new process namespace takes every process along if the first one is killed.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def test_streams_finish_after_a_cut_link_and_old_messages_change_nothing(build_dir, tiny_model_dir):
    if missing := [name for name in ("ip", "nsenter", "unshare") if not shutil.which(name)]:
        pytest.skip(f"network namespaces cannot be made without {', '.join(missing)}")
    links = "ip link add type bridge && ip link add type veth"
    trial = subprocess.run([*UNSHARE, "sh", "-c", links], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"network namespaces cannot be made here: {trial.stderr.strip()}")

    module = "tests.e2e.workers.partition"
    command = [*UNSHARE, sys.executable, "-m", module, build_dir, tiny_model_dir]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=DEADLINE_SECONDS)

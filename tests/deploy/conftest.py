"""These tests take over a network namespace, which scripts/test_deploy.sh makes for them."""

import os
from contextlib import ExitStack

import pytest

from tests.deploy.chart import run
from tests.deploy.network import make_bridge
from tests.deploy.node import Node
from tests.e2e.cuda_server import CUDA_MODEL, cuda_flags
from tests.e2e.models import TinyModel


@pytest.fixture(scope="session", autouse=True)
def network():
    if run("ip", "-oneline", "address"):
        pytest.exit("run these tests with `./run test deploy` or scripts/test_deploy.sh")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    make_bridge()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return TinyModel().write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def node(build_dir, tmp_path):
    with ExitStack() as stack:
        yield Node(build_dir, tmp_path, stack)


@pytest.fixture(scope="session")
def small_values(model_dir):
    """For a pod that serves a tiny model from a mounted folder, to anyone."""
    return {
        "model": "/model",
        "extraVolumes": [{"name": "model", "hostPath": {"path": str(model_dir)}}],
        "extraVolumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
        "extraArgs": ["--threads=1"],
        "resources": {"limits": {"memory": "400Mi"}},
        "auth": {"enabled": False},
        "preStopSeconds": 0,
    }


@pytest.fixture
def gpu_values(build_dir, small_values, tmp_path):
    """The same, on two simulated GPUs."""
    if not (build_dir / "gpusim" / "libnccl.so.2").exists():
        pytest.skip("the simulator was not built, as CMake found no CUDA 13 toolkit with NCCL")
    folders = {"model": CUDA_MODEL.write(tmp_path / "model"), "simulator": build_dir / "gpusim"}
    env = {"LD_LIBRARY_PATH": "/simulator", "GPUSIM_DEVICES": "2"}
    return {
        **small_values,
        "gpus": 2,
        "resources": {"limits": {"memory": "4Gi"}},
        "extraArgs": [str(word) for word in cuda_flags("--device", "cuda")[2:]],
        "extraEnv": [{"name": name, "value": value} for name, value in env.items()],
        "extraVolumes": [{"name": n, "hostPath": {"path": str(f)}} for n, f in folders.items()],
        "extraVolumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in folders],
    }

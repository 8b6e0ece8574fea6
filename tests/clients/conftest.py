"""The Python package as it is shipped, and what the end-to-end tests have to serve it with."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.clients.programs import PACKAGE, Program
from tests.conftest import REPOSITORY
from tests.e2e.conftest import secrets, serve, tiny_model_dir  # noqa: F401
from tests.e2e.models import TinyModel
from tests.e2e.server import Server

# So long that a request which fills it is still running when a test has done with it.
LONG_CONTEXT = 32768


@pytest.fixture(scope="session")
def site_dir(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    # Building writes into the package's source, so each pytest process builds from its own copy.
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(REPOSITORY / "proto", copy / "proto")
    source = shutil.copytree(PACKAGE, copy / PACKAGE.relative_to(REPOSITORY))
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder]
    subprocess.run(command, cwd=source, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="session")
def cistern(site_dir):
    """The package, under another name: in this process, the tests' own stubs are `cistern.v1`."""
    spec = importlib.util.spec_from_file_location("shipped", site_dir / "cistern/__init__.py")
    sys.modules["shipped"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


@pytest.fixture(autouse=True)
def no_key_from_the_environment(monkeypatch):
    monkeypatch.delenv("CISTERN_API_KEY", raising=False)


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    """Shared: leave it awake."""
    model = TinyModel(context=LONG_CONTEXT).write(tmp_path_factory.mktemp("long"))
    flags = ("--served-model-name", "long", "--kv-cache-tokens", LONG_CONTEXT, "--threads", 1)
    with Server(build_dir, model, *flags) as server:
        yield server


@pytest.fixture
def client(cistern, server):
    server.wait_until_idle()
    with cistern.connect(server.grpc_address) as client:
        yield client


@pytest.fixture
def program(build_dir, site_dir, tmp_path):
    """program(code, *arguments) starts a Python that can import the package and find the server."""
    programs = []

    def start(code, *arguments, python=sys.executable, **variables):
        env = {
            **os.environ,
            "PATH": f"{build_dir / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(site_dir),
            **variables,
        }
        programs.append(Program([python, "-u", "-W", "error"], code, arguments, tmp_path, env))
        return programs[-1]

    yield start
    for each in programs:
        each.kill()

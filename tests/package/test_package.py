"""What users install: the packages, the images' contents and a build from a clone.

These tests build the last commit, not the working tree.
"""

import json
import re
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import psutil
import pytest

from tests.conftest import REPOSITORY
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.cuda_server import CUDA_MODEL, cuda_flags
from tests.package.debian_root import DebianRoot
from tests.package.dockerfile import Dockerfile, Image, host_ccache

pytestmark = pytest.mark.timeout(3600)

QUESTION = {"role": "user", "content": "What is the capital of France?"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("roots")
    yield path
    shutil.rmtree(path)  # Several GB.


@pytest.fixture(scope="module")
def dockerfile(folder):
    clone = folder / "clone"
    subprocess.run(["git", "clone", "--quiet", REPOSITORY.as_uri(), clone], check=True)
    bare = DebianRoot.bootstrap(folder / "bare")
    return Dockerfile(clone / "deploy/docker/Dockerfile", clone, bare, folder)


@pytest.fixture(scope="module")
def hub_cache(real_model_dir):
    """Options that give a container the default model, as if it had downloaded it before."""
    return ("--ro-bind", real_model_dir.parents[2], "/cache/hub", "--setenv", "HF_HUB_OFFLINE", 1)


@contextmanager
def serving(image, options, *flags):
    """Runs the image as `docker run --read-only` would, and yields a function that asks it."""
    user, group = image.user.split(":")
    launcher = image.root.launcher(
        *("--as-pid-1", "--cap-add", "ALL", "--perms", "1777", "--tmpfs", "/tmp"),
        *("--chmod", "1777", "/dev/shm", *options, "--remount-ro", "/"),
    )
    as_user = ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"]
    ports = ["--host", "127.0.0.1", "--http-port", "0", "--grpc-port", "0"]
    command = [*launcher, *as_user, *image.entrypoint, image.command[0], *ports, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as container:
        try:
            urls = (re.match(r" +HTTP +(\S+)", line) for line in container.stdout)
            announced = next(filter(None, urls), None)
            assert announced, f"the server exited with {container.wait()}"
            url = announced[1]
            (first,) = psutil.Process(container.pid).children()
            assert first.uids().real == int(user)

            def ask(route, **body):
                request = urllib.request.Request(url + route, json.dumps(body).encode())
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    request, timeout=DEADLINE_SECONDS
                ) as reply:
                    return json.load(reply)

            yield ask
            first.terminate()
            assert container.wait(DEADLINE_SECONDS) == 0
        finally:
            if container.poll() is None:
                for process in psutil.Process(container.pid).children():
                    process.kill()  # And with process 1, all the rest.


def assert_knows_the_capital(ask):
    reply = ask("/v1/chat/completions", messages=[QUESTION], temperature=0, max_tokens=16)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    reply = ask("/v1/chat/completions", messages=[QUESTION], structured_outputs={"choice": ["42"]})
    assert reply["choices"][0]["message"]["content"] == "42"


def test_package_in_a_bare_root_serves_as_the_cpu_image_would(dockerfile, hub_cache):
    image = dockerfile.build("cpu")
    assert image.user == "65532:65532"
    version = image.root.run("dpkg-query --show --showformat '${Version}' cistern")
    assert image.root.run("cistern --version") == f"cistern {version}\n"
    assert not re.search(r"cuda|nvidia|-dev\b|g\+\+", image.root.run("dpkg-query --show"))
    assert (image.root / "/etc/ssl/certs/ca-certificates.crt").exists()  # For the hub.
    assert (image.root / "/cache").stat().st_uid == 65532
    with serving(image, hub_cache, "--memory", "1GiB") as ask:
        assert_knows_the_capital(ask)


def test_install_built_from_a_clone_serves_without_its_sources(dockerfile, hub_cache):
    root = dockerfile.build("build").root
    root.run("cmake --install build && mkdir /cache")
    image = Image(root, "65534:65534", ["/usr/local/bin/cistern"], ["serve"])
    options = (*hub_cache, "--setenv", "HF_HOME", "/cache", "--tmpfs", "/src")
    with serving(image, options, "--memory", "1GiB") as ask:
        assert_knows_the_capital(ask)


def test_cuda_image_has_the_real_libraries_and_serves_on_the_simulator(
    dockerfile, build_dir, folder
):
    image = dockerfile.build("cuda")
    libraries = image.root.run("ldd /usr/bin/cistern-worker-cuda /usr/local/cuda/lib/*")
    assert "not found" not in libraries
    assert "/usr/local/cuda/lib/libcublasLt.so.13" in libraries
    assert "/usr/local/cuda/lib/libnvrtc.so.13" in libraries

    if not (build_dir / "gpusim" / "libnccl.so.2").exists():
        pytest.skip("the simulator was not built, as CMake found no CUDA 13 toolkit with NCCL")
    # In the driver's place, it comes before the real libraries.
    (image.root / "/usr/local/nvidia").mkdir()
    options = ("--ro-bind", build_dir / "gpusim", "/usr/local/nvidia/lib64")
    options += ("--ro-bind", CUDA_MODEL.write(folder / "model"), "/mnt")
    options += ("--setenv", "GPUSIM_DEVICES", 2)
    with serving(image, options, "/mnt", *cuda_flags("--tensor-parallel-size", 2)) as ask:
        reply = ask("/v1/completions", prompt="A cistern", max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3


def test_cuda_package_lacks_only_the_libraries_of_nvidias_packages(dockerfile, folder):
    builder = dockerfile.build("build-cuda").root
    builder.run("scripts/package.sh", {"/root/.cache/ccache": host_ccache()})
    root = dockerfile.build("runtime").root.clone(folder / "both-packages")
    nvidias = "cuda-cudart-13-0,libcublas-13-0"
    root.run(
        f"dpkg --install --ignore-depends={nvidias} /mnt/cistern_*.deb /mnt/cistern-cuda_*.deb",
        {"/mnt": builder / "/src/build/packages"},
    )
    depends = root.run("dpkg-query --show --showformat '${Depends}' cistern-cuda").split(", ")
    assert set(nvidias.split(",")) < set(depends)
    missing = re.findall(r"(\S+) => not found", root.run("ldd /usr/bin/cistern-worker-cuda"))
    assert sorted(missing) == ["libcublasLt.so.13", "libcudart.so.13"]

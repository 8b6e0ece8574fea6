"""Writes an archive that runs the check on an offline machine with only CUDA and PyTorch.

gpu-check        the launcher
bin/, test-bin/  the programs, as in a build folder
lib/             their libraries, but for CUDA's, glibc's and the compiler's
gpusim/          the simulator, to rehearse with
tests/           this package and what it imports
python/3.N/      transformers and what it needs, for each Python
"""

import hashlib
import lzma
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.e2e.server import MIB
from tests.gpu_check.machine import OP_SUITE, PRODUCT, Unavailable, is_cuda, shared_libraries

NAME = "cistern-gpu-check"
MAX_BYTES = 60 * MIB

_REPOSITORY = Path(__file__).resolve().parents[2]
_E2E_MODULES = ("choices", "credentials", "models", "reference", "reports", "server")

_PYTHONS = ("3.11", "3.12", "3.13", "3.14")
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")
_REQUIREMENTS = ("numpy", "psutil", "transformers")
# A downloader, and packages' own tests.
_UNNEEDED = re.compile(r"^hf_xet|^(numpy|regex|psutil)/(.*/)?tests/")

# These go with the loader. Debian's C++ runtime would ask for a newer glibc than all the rest do.
_SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s))\.so")


def pack(build_dir: Path, scratch: Path, output: Path) -> Path:
    root = scratch / NAME
    add_programs(build_dir, root)
    add_sources(root)
    for python in _PYTHONS:
        print(f"fetching packages for Python {python}", file=sys.stderr)
        _add_packages(python, scratch / "wheels" / python, root / "python" / python)
    print("compressing", file=sys.stderr)
    output.mkdir(parents=True, exist_ok=True)
    archive = output / f"{NAME}.tar.xz"
    _compress(root, archive)
    if (size := archive.stat().st_size) > MAX_BYTES:
        raise Unavailable(f"{archive} has {size / MIB:.1f} MiB, over {MAX_BYTES // MIB}")
    return archive


def add_programs(build_dir: Path, root: Path) -> None:
    simulator = [str(path.relative_to(build_dir)) for path in build_dir.glob("gpusim/*.so*")]
    for name in (*PRODUCT, *OP_SUITE, *simulator):
        _copy(build_dir / name, root / name)
        for library, path in shared_libraries(build_dir / name).items():
            ours = path.is_relative_to(build_dir)
            if not (ours or is_cuda(library) or _SYSTEM_LIBRARY.match(library)):
                _copy(path, root / "lib" / library)


def add_sources(root: Path) -> None:
    package = _REPOSITORY / "tests" / "gpu_check"
    modules = [_REPOSITORY / "tests" / "e2e" / f"{name}.py" for name in _E2E_MODULES]
    for path in (*package.glob("*.py"), *modules, _REPOSITORY / "LICENSE"):
        _copy(path, root / path.relative_to(_REPOSITORY))
    # Without this, any installed package called `tests` would hide ours.
    (root / "tests" / "__init__.py").touch()
    _copy(_REPOSITORY / "docs" / "gpu-check.md", root / "README.md")
    (root / "tests" / "gpu_check" / "launcher.py").rename(root / "gpu-check").chmod(0o755)


def _add_packages(python: str, wheels: Path, target: Path) -> None:
    """In the versions that the tests use."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--platform={name}_{platform.machine()}" for name in _PLATFORMS]
    command += [f"--python-version={python}", f"--dest={wheels}"]
    command += [f"--constraint={_REPOSITORY / 'tests' / 'requirements.txt'}", *_REQUIREMENTS]
    if subprocess.run(command, stdout=sys.stderr).returncode != 0:
        raise Unavailable(f"pip could not fetch the packages for Python {python}")
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(target, [n for n in wheel.namelist() if not _UNNEEDED.search(n)])


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _compress(root: Path, archive: Path) -> None:
    """Stores equal files once, and puts similar ones side by side: most are in every Python."""
    files = [path for path in root.rglob("*") if path.is_file()]
    first_names: dict[bytes, str] = {}
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 4, "dict_size": 64 * MIB}]
    with (
        lzma.open(archive, "wb", filters=filters) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for path in sorted(files, key=lambda path: (path.suffix, path.name, path)):
            entry = tar.gettarinfo(path, str(path.relative_to(root.parent)))
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            digest = hashlib.sha256(path.read_bytes()).digest()
            first = first_names.setdefault(digest, entry.name)
            if first != entry.name and entry.size > 0:
                entry.type, entry.linkname, entry.size = tarfile.LNKTYPE, first, 0
            with path.open("rb") as file:
                tar.addfile(entry, file)

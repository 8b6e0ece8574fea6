"""Writes one file that Python runs, for an offline machine. It is a zip archive of:

__main__.py      the launcher, which unpacks the rest into a temporary folder
stages.txt       the stages that it runs by default
bin/, test-bin/  the programs of those stages, as in a build folder
lib/             their libraries, but for CUDA's, glibc's and the compiler's
gpusim/          the simulator, to rehearse with
tests/           this package and what it imports
python/          on request, transformers and what it needs for a Python, as 3.N.tar.xz
"""

import hashlib
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tests.gpu_check.machine import MIB, is_cuda, shared_libraries
from tests.gpu_check.results import Unavailable
from tests.gpu_check.stages import programs_of, select

NAME = "cistern-gpu-check.pyz"
MAX_BYTES = 60 * MIB

_REPOSITORY = Path(__file__).resolve().parents[2]
_PINS = _REPOSITORY / "tests" / "requirements.txt"
_E2E_MODULES = ("choices", "credentials", "models", "reference", "reports", "server")

_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")
_REQUIREMENTS = ("numpy", "psutil", "transformers")
# A downloader, and packages' own tests.
_UNNEEDED = re.compile(r"^hf_xet|^(numpy|regex|psutil)/(.*/)?tests/")

# These go with the loader. Debian's C++ runtime would ask for a newer glibc than all the rest do.
_SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s))\.so")

# Each file's name in the archive, and where it comes from.
Files = dict[str, Path]


def pack(build_dir: Path, names: Sequence[str], pythons: Sequence[str], output: Path) -> Path:
    files = _programs(build_dir, programs_of(select(names))) | _sources()
    packages = {python: _packages(python, build_dir / "gpu-check-packages") for python in pythons}
    output.mkdir(parents=True, exist_ok=True)
    path = output / NAME
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        archive.writestr("stages.txt", "\n".join(names))
        # Without this, any installed package called `tests` would hide ours.
        archive.writestr("tests/__init__.py", "")
        for name, source in files.items():
            archive.write(source, name)
        for python, source in packages.items():
            archive.write(source, f"python/{python}.tar.xz", zipfile.ZIP_STORED)
    if (size := path.stat().st_size) > MAX_BYTES:
        raise Unavailable(f"{path} has {size / MIB:.1f} MiB, over {MAX_BYTES // MIB}")
    return path


def _programs(build_dir: Path, programs: Sequence[str]) -> Files:
    simulator = [str(path.relative_to(build_dir)) for path in build_dir.glob("gpusim/*.so.*")]
    files: Files = {}
    for name in (*programs, *simulator):
        files[name] = build_dir / name
        for library, path in shared_libraries(build_dir / name).items():
            ours = path.is_relative_to(build_dir)
            if not (ours or is_cuda(library) or _SYSTEM_LIBRARY.match(library)):
                files[f"lib/{library}"] = path
    return files


def _sources() -> Files:
    package = Path(__file__).resolve().parent
    modules = [_REPOSITORY / "tests" / "e2e" / f"{name}.py" for name in _E2E_MODULES]
    paths = (*package.rglob("*.py"), *modules, _REPOSITORY / "LICENSE")
    files = {str(path.relative_to(_REPOSITORY)): path for path in paths}
    files["__main__.py"] = files.pop("tests/gpu_check/launcher.py")
    return files | {"README.md": _REPOSITORY / "docs" / "gpu-check.md"}


def _packages(python: str, cache: Path) -> Path:
    """In the versions that the tests use. Only xz makes them small enough, so they are cached."""
    path = cache / f"{python}-{hashlib.sha256(_PINS.read_bytes()).hexdigest()[:12]}.tar.xz"
    if not path.exists():
        print(f"fetching and compressing the packages for Python {python}", file=sys.stderr)
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unpacked, draft = Path(scratch, "unpacked"), Path(scratch, path.name)
            _fetch(python, wheels=Path(scratch), target=unpacked)
            with tarfile.open(draft, "w:xz", preset=4) as tar:
                tar.add(unpacked, ".")
            draft.replace(path)
    return path


def _fetch(python: str, wheels: Path, target: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--platform={name}_{platform.machine()}" for name in _PLATFORMS]
    command += [f"--python-version={python}", f"--dest={wheels}"]
    command += [f"--constraint={_PINS}", *_REQUIREMENTS]
    if subprocess.run(command, stdout=sys.stderr).returncode != 0:
        raise Unavailable(f"pip could not fetch the packages for Python {python}")
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(target, [n for n in wheel.namelist() if not _UNNEEDED.search(n)])

"""The GPU under test, or the simulator in its place, and the programs that run on it."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from tests.gpu_check.results import Unavailable

MIB = 1 << 20

PRODUCT = ("bin/cistern", "bin/cistern-worker-cuda", "bin/cistern-grammar")
OP_SUITE = ("test-bin/cuda_kernels_test", "test-bin/ptx_semantics_test")
OP_BENCH = "test-bin/cuda_ops_bench"

_RUNTIME, _CUBLAS = "libcudart.so.13", "libcublasLt.so.13"

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    build_dir: Path  # A build folder, or an unpacked archive.
    scratch: Path  # Emptied after each stage.
    gpu_uuid: str | None  # None in simulation.
    second_gpu_uuid: str | None = None  # Only for tensor parallelism.
    serve_flags: tuple[str, ...] = ()  # The user's, for every server.
    filters: tuple[str, ...] = ()  # If any, only ops and cases whose names have one are timed.
    complaints: list[str] = field(default_factory=list)  # Of the stage's servers. They fail it.

    @classmethod
    def with_gpu(cls, build_dir: Path, scratch: Path) -> Self:
        """Takes the first visible GPU, and makes it the only one for this process and its children.

        CUDA and nvidia-smi number GPUs differently, but agree on their UUIDs.
        """
        first, *others = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        if not first:
            raise Unavailable("no GPU: CUDA_VISIBLE_DEVICES is empty")
        uuid = os.environ["CUDA_VISIBLE_DEVICES"] = _ask_driver(first, "uuid")
        try:
            return cls(build_dir, scratch, uuid, _ask_driver(others[0], "uuid") if others else None)
        except Unavailable:
            return cls(build_dir, scratch, uuid)

    @property
    def simulated(self) -> bool:
        return self.gpu_uuid is None

    def pick(self, full: T, toy: T) -> T:
        return toy if self.simulated else full

    def env(self, both_gpus: bool = False) -> dict[str, str]:
        """For Cistern's programs. Python must not see these libraries: PyTorch has its own."""
        env = dict(os.environ)
        if both_gpus and self.simulated:
            env["GPUSIM_DEVICES"] = "2"
        elif both_gpus:
            if not self.second_gpu_uuid:
                raise Unavailable("only one GPU is visible")
            env["CUDA_VISIBLE_DEVICES"] = f"{self.gpu_uuid},{self.second_gpu_uuid}"
        folders = [self.build_dir / "lib"]
        if self.simulated:
            folders.append(self.build_dir / "gpusim")
            env["GPUSIM_STATS"] = str(self.scratch / "gpusim-%p.json")
        folders += map(Path, filter(None, env.get("LD_LIBRARY_PATH", "").split(":")))
        if not self.simulated:
            folders += _cuda_library_folders()
        return env | {"LD_LIBRARY_PATH": ":".join(map(str, folders))}

    def used_bytes(self, worker_pid: int | None, rank: int = 0) -> int:
        """Device memory in use. On a GPU it is every process's: containers hide their ids."""
        if gpu := (self.gpu_uuid, self.second_gpu_uuid)[rank]:
            used = _ask_driver(gpu, "memory.used")
            if not used.isdigit():
                raise Unavailable(f"nvidia-smi gives the GPU's used memory as {used}")
            return int(used) * MIB
        if worker_pid is None:
            return 0
        counters = json.loads((self.scratch / f"gpusim-{worker_pid}.json").read_text())
        return int(counters["device_bytes"])

    def probe(self) -> str:
        """The GPU's name as the worker sees it. Raises Unavailable if the worker cannot start."""
        worker = self.build_dir / PRODUCT[1]
        return str(json.loads(output_of(worker, "--probe", env=self.env()))["name"])

    def describe(self) -> dict[str, str]:
        """The hardware and the software around Cistern."""
        libraries = {
            name: path
            for program in self._programs()
            for name, path in shared_libraries(program, self.env()).items()
            if name in (_RUNTIME, _CUBLAS)
        }
        for path in libraries.values():
            if (path.parent.name == "gpusim") != self.simulated:
                raise Unavailable(f"the programs would load {path}; is LD_LIBRARY_PATH right?")
        return {
            **self._describe_gpu(),
            **{name: self._describe_library(libraries.get(name)) for name in (_RUNTIME, _CUBLAS)},
            "Host": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
            "Python": platform.python_version(),
            "PyTorch": _installed_version("torch"),
            "transformers": _installed_version("transformers"),
        }

    def describe_build(self) -> str:
        programs, digest = self._programs(), hashlib.sha256()
        for program in programs:
            digest.update(program.read_bytes())
        parts = [f"build {digest.hexdigest()[:12]}"]
        if (cistern := self.build_dir / PRODUCT[0]) in programs:
            parts.insert(0, output_of(cistern, "--version", env=self.env()))
        if self.serve_flags:
            parts.append(f"served with {shlex.join(self.serve_flags)}")
        return ", ".join(parts)

    def _programs(self) -> list[Path]:
        """Those that are here. An archive has only what its stages need."""
        paths = (self.build_dir / name for name in (*PRODUCT, *OP_SUITE, OP_BENCH))
        return [path for path in paths if path.exists()]

    def _describe_library(self, path: Path | None) -> str:
        if path is None:
            return "not found"
        if self.simulated:
            return "the simulator's"
        library, version = ctypes.CDLL(str(path)), ctypes.c_int()
        if path.name == _CUBLAS:
            return f"version {library.cublasLtGetVersion()}, {path}"
        library.cudaRuntimeGetVersion(ctypes.byref(version))
        return f"version {version.value}, {path}"

    def _describe_gpu(self) -> dict[str, str]:
        if not self.gpu_uuid:
            return {"GPU": "none (simulated)", "Driver": "none (simulated)"}
        answer = _ask_driver(self.gpu_uuid, "name,memory.total,compute_cap,driver_version")
        name, mib, capability, driver = map(str.strip, answer.rsplit(",", 3))
        return {"GPU": f"{name}, {mib} MiB, compute capability {capability}", "Driver": driver}


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    """Raises Unavailable, with the program's last line, if it cannot run or fails."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"cannot run {name}: {error}") from error
    if done.returncode != 0:
        lines = (done.stderr or done.stdout).strip().splitlines() or [f"status {done.returncode}"]
        raise Unavailable(f"{name} failed: {lines[-1]}")
    return done.stdout.strip()


def shared_libraries(program: Path, env: dict[str, str] | None = None) -> dict[str, Path]:
    """Those that the loader finds for `program`, by the names that it asks for."""
    lines = (line.split(" => ") for line in output_of("ldd", program, env=env).splitlines())
    found = (line for line in lines if len(line) == 2 and line[1].startswith("/"))
    return {name.strip(): Path(place.rsplit(" (", 1)[0]) for name, place in found}


def is_cuda(library: str) -> bool:
    return library.startswith(("libcuda.", "libcudart.", "libcublas", "libnccl."))


def toolkit_folders() -> list[Path]:
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    nvcc = shutil.which("nvcc")
    return [*named, *([Path(nvcc).resolve().parents[1]] if nvcc else []), Path("/usr/local/cuda")]


def _cuda_library_folders() -> list[Path]:
    """The toolkit's, then those of the wheels that came with PyTorch."""
    wheels = importlib.util.find_spec("nvidia")
    roots = toolkit_folders()
    if wheels and wheels.submodule_search_locations:
        for place in wheels.submodule_search_locations:
            roots += [Path(place, "cu13"), Path(place, "nccl")]
    folders = dict.fromkeys(root / name for root in roots for name in ("lib64", "lib"))
    return [folder for folder in folders if any(is_cuda(path.name) for path in folder.glob("*"))]


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _ask_driver(gpu: str, query: str) -> str:
    if not shutil.which("nvidia-smi"):
        raise Unavailable("no GPU: nvidia-smi is not installed")
    return output_of(
        "nvidia-smi", f"--id={gpu}", f"--query-gpu={query}", "--format=csv,noheader,nounits"
    )

"""A folder that holds a Debian system, and commands that run in it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HOST_CERTIFICATES = "/run/host-certificates.crt"

# What lets apt and pip reach the mirrors that this machine uses.
_HOST_SETTINGS = ("/etc/apt/sources.list", "/etc/apt/sources.list.d", "/etc/apt/apt.conf.d")
_HOST_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")
_HOST_FILES = {
    "/etc/hosts": "/etc/hosts",
    "/etc/resolv.conf": "/etc/resolv.conf",
    "/etc/ssl/certs/ca-certificates.crt": _HOST_CERTIFICATES,
}


def _mirror() -> str:
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm"]
    mirrors = subprocess.check_output([*query, "Origin: Debian"], text=True).split()
    assert mirrors, "apt knows no mirror of Debian 12 on this machine"
    return mirrors[0]


@dataclass
class DebianRoot:
    path: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": _PATH, "HOME": "/root"})
    working_folder: str = "/"

    @classmethod
    def bootstrap(cls, path: Path) -> Self:
        """With only apt and the essential packages."""
        command = ["debootstrap", "--variant=minbase", "bookworm", str(path), _mirror()]
        subprocess.run(["unshare", "--mount", *command], check=True)
        root = cls(path)
        (root / "/etc/apt/sources.list").unlink()
        for setting in filter(os.path.exists, _HOST_SETTINGS):
            copy(Path(setting), root / setting)
        # As in Debian's images, dpkg need not wait for the disk.
        (root / "/etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
        return root

    def __truediv__(self, path: str) -> Path:
        return self.path / path.lstrip("/")

    def clone(self, path: Path) -> "DebianRoot":
        copy(self.path, path)
        return DebianRoot(path, dict(self.env), self.working_folder)

    def launcher(self, *options: object) -> list[str]:
        """The command that runs the rest of its arguments in this root. `options` are bwrap's."""
        words = ["bwrap", "--die-with-parent", "--unshare-pid", "--bind", self.path, "/"]
        words += ["--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"]
        words += ["--chdir", self.working_folder, "--clearenv"]
        for name, value in self.env.items():
            words += ["--setenv", name, value]
        return [str(word) for word in (*words, *options)]

    def run(self, script: str, mounts: Mapping[str, Path] | None = None) -> str:
        """Runs it as root, with the machine's network. Returns its output."""
        options: list[object] = ["--cap-add", "ALL", "--setenv", "PIP_CERT", _HOST_CERTIFICATES]
        for name in filter(os.environ.__contains__, _HOST_VARIABLES):
            options += ["--setenv", name, os.environ[name]]
        for source, target in _HOST_FILES.items():
            options += ["--ro-bind-try", source, target]
        for target, folder in (mounts or {}).items():
            options += ["--bind", folder, target]
        return _output_of([*self.launcher(*options), "sh", "-c", script])


def copy(source: Path, target: Path) -> None:
    """A folder is merged into one that is already there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "--archive", "--no-target-directory", source, target], check=True)


def _output_of(command: Sequence[str]) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
    return result.stdout

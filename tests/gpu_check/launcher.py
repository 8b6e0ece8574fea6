"""The archive's `__main__`. It starts on an old Python too, to say that it is too old."""

import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

OLDEST_TRANSFORMERS = 5


def has_transformers() -> bool:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return int(version("transformers").split(".")[0]) >= OLDEST_TRANSFORMERS
    except PackageNotFoundError:
        return False


def unpack(root: Path) -> None:
    with zipfile.ZipFile(Path(__file__).parent) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, root)).chmod(entry.external_attr >> 16 & 0o777)


def add_packages(root: Path) -> None:
    """If the archive has any for this Python."""
    packed = root / "python" / f"{sys.version_info.major}.{sys.version_info.minor}.tar.xz"
    if packed.exists():
        shutil.unpack_archive(packed, root / "packages")
        # The machine's own transformers suits its PyTorch, and ours suits the packages beside it.
        sys.path.insert(len(sys.path) if has_transformers() else 1, str(root / "packages"))


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("gpu-check: this needs Python 3.11 or later")
    with tempfile.TemporaryDirectory(prefix="cistern-gpu-check-") as folder:
        root = Path(folder)
        unpack(root)
        # The archive was first on this path, which child processes inherit.
        sys.path[0] = folder
        add_packages(root)

        from tests.gpu_check.__main__ import main as check

        sys.argv[1:1] = ["--build-dir", folder]
        return check(packed_names=(root / "stages.txt").read_text().split())


if __name__ == "__main__":
    sys.exit(main())

"""A real memory cgroup below this process's own, so that the limits above still hold."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.server import wait_for

_MOUNT = Path("/sys/fs/cgroup")


def _own_group() -> tuple[Path, int]:
    """Its folder, and the version of its memory controller."""
    groups = Path("/proc/self/cgroup").read_text()
    if match := re.search(r"^\d+:memory:/(.*)", groups, re.M):
        return _MOUNT / "memory" / match[1], 1
    return _MOUNT / groups.rpartition("0::/")[2].strip(), 2


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    version: int

    @property
    def launcher(self) -> list[str]:
        """The command that runs the rest of its arguments in the group."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def num_oom_kills(self) -> int:
        events = self.folder / ("memory.oom_control" if self.version == 1 else "memory.events")
        return int(dict(map(str.split, events.read_text().splitlines()))["oom_kill"])

    def kernel_bytes(self) -> int:
        """What the kernel holds for the group now, its socket buffers included."""
        if self.version == 1:
            names = ("memory.kmem.usage_in_bytes", "memory.kmem.tcp.usage_in_bytes")
            return sum(int((self.folder / name).read_text()) for name in names)
        stat = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
        return int(stat["kernel"]) + int(stat["sock"])

    def is_empty(self) -> bool:
        return not (self.folder / "cgroup.procs").read_text()


@contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[Cgroup]:
    """Fails at the end if the kernel killed anything in it. Raises OSError if there can be none."""
    parent, version = _own_group()
    group = Cgroup(parent / f"cistern-test-{uuid.uuid4().hex}", version)
    group.folder.mkdir()
    try:
        limit = group.folder / ("memory.limit_in_bytes" if version == 1 else "memory.max")
        limit.write_text(str(limit_bytes))
        if version == 1:  # It counts TCP's buffers only once they have a limit.
            (group.folder / "memory.kmem.tcp.limit_in_bytes").write_text(str(1 << 40))
        yield group
        assert group.num_oom_kills() == 0, "there was an OOM kill"
    finally:
        wait_for(group.is_empty, "the cgroup's processes to end")
        group.folder.rmdir()


def why_no_cgroups() -> str | None:
    try:
        with memory_cgroup(1 << 30):
            return None
    except OSError as error:
        return f"this process cannot make a memory cgroup: {error}"

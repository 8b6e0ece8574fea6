"""Takes a Dockerfile's steps without Docker. A root made by debootstrap stands for Debian's image,
and any instruction that is not known here is an error."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.package.debian_root import DebianRoot, copy

BASE_IMAGE = "debian:12-slim"


@dataclass(frozen=True)
class Image:
    root: DebianRoot
    user: str = "0:0"
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


class Dockerfile:
    """Builds each stage once, in `folder`, when it is first asked for."""

    def __init__(self, path: Path, context: Path, bare: DebianRoot, folder: Path) -> None:
        self._context = context
        self._folder = folder
        self._images = {BASE_IMAGE: Image(bare)}
        self._stages: dict[str, tuple[str, list[str]]] = {}
        text = re.sub(r"^#.*\n|\\\n", "", path.read_text(), flags=re.M)
        for stage in re.split(r"^FROM ", text, flags=re.M)[1:]:
            heading, *lines = filter(None, stage.splitlines())
            base, name = heading.split(" AS ")
            self._stages[name] = (base, lines)

    def build(self, stage: str) -> Image:
        if stage not in self._images:
            base_name, lines = self._stages[stage]
            base = self.build(base_name)
            image = replace(base, root=base.root.clone(self._folder / stage))
            for line in lines:
                image = self._follow(image, *line.split(maxsplit=1))
            self._images[stage] = image
        return self._images[stage]

    def _follow(self, image: Image, instruction: str, rest: str) -> Image:
        root = image.root
        match instruction:
            case "USER":
                return replace(image, user=rest)
            case "ENTRYPOINT":
                return replace(image, entrypoint=json.loads(rest))
            case "CMD":
                return replace(image, command=json.loads(rest))
            case "ENV":
                root.env |= dict(word.split("=", 1) for word in shlex.split(rest))
            case "WORKDIR":
                (root / rest).mkdir(exist_ok=True)
                root.working_folder = rest
            case "COPY":
                self._copy(root, *rest.split())
            case "RUN":
                assert image.user == "0:0"
                self._run(root, rest)
            case _:
                assert instruction == "EXPOSE", f"{instruction} is not known"
        return image

    def _copy(self, root: DebianRoot, *words: str) -> None:
        *sources, target = words
        if sources == ["."]:
            ignored = (self._context / ".dockerignore").read_text().split()
            copy(self._context, root / target)
            for path in [path for pattern in ignored for path in (root / target).glob(pattern)]:
                shutil.rmtree(path)
            return
        origin = self.build(sources.pop(0).removeprefix("--from=")).root
        for source in sources:
            name = Path(source).name if target.endswith("/") else ""
            copy(origin / source, root / target / name)

    def _run(self, root: DebianRoot, script: str) -> None:
        mounts = {}
        if script.startswith("--mount="):
            flag, script = script.split(maxsplit=1)
            mount = dict(pair.split("=") for pair in flag.removeprefix("--mount=").split(","))
            if mount["type"] == "cache":
                mounts[mount["target"]] = host_ccache()
            else:
                mounts[mount["target"]] = self.build(mount["from"]).root / mount["source"]
        root.run(script, mounts)


def host_ccache() -> Path:
    folder = Path(subprocess.check_output(["ccache", "--get-config=cache_dir"], text=True).strip())
    folder.mkdir(parents=True, exist_ok=True)
    return folder

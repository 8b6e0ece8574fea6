"""Compiles the server's own proto into the package whenever it is built."""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROTO = "cistern/v1/inference.proto"


class CompileProto(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "PKG-INFO").exists():  # A source distribution, which has it compiled.
            return
        protos = (root / "../../proto").resolve()
        output = root / "src/cistern/inference.binpb"
        if protoc.main(["protoc", f"-I{protos}", f"--descriptor_set_out={output}", PROTO]) != 0:
            raise RuntimeError(f"cannot compile {protos / PROTO}: build in a whole checkout")

"""The messages of inference.proto, as attributes of `pb`.

They are made from the compiled proto, which any protobuf runtime can load. Generated code would
refuse a runtime older than its compiler, and would clash with a program's own copy of the stubs.
"""

from importlib import resources
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

PACKAGE = "cistern.v1"


def _load() -> Any:
    compiled = resources.files(__package__).joinpath("inference.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    classes = message_factory.GetMessages(files)
    return SimpleNamespace(**{name.removeprefix(f"{PACKAGE}."): classes[name] for name in classes})


pb = _load()


def enum_word(message: Any, field: str) -> str:
    """An enum field's value without its prefix: "stop" for FINISH_REASON_STOP."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    value = values.get(getattr(message, field))
    if value is None:  # A newer server's.
        return "unknown"
    return str(value.name.removeprefix(values[0].name.removesuffix("UNSPECIFIED")).lower())

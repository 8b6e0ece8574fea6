"""Reads the google.rpc.Status that a failed call has in its trailers."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from ._errors import Error


def _load() -> Any:
    """A message that any of google.rpc's can be read as, so that their package is not needed."""
    file = descriptor_pb2.FileDescriptorProto(name="cistern/fields.proto", syntax="proto3")
    message = file.message_type.add(name="Fields")
    for number, name in enumerate(("first", "second", "third"), start=1):
        message.field.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    return message_factory.GetMessages([file])["Fields"].FromString


_read = _load()


def add_details(error: Error, failure: Any) -> Error:
    """Gives `error` the reason and the field that the call's `failure` names, if it does."""
    for name, status in tuple(failure.trailing_metadata() or ()):
        if name == "grpc-status-details-bin":
            try:
                for detail in map(_read, _read(status).third):
                    _add_detail(error, detail.first[0], _read(detail.second[0]))
            except (DecodeError, IndexError, UnicodeDecodeError):  # A proxy's may be anything.
                pass
    return error


def _add_detail(error: Error, type_url: bytes, detail: Any) -> None:
    if type_url.endswith(b"/google.rpc.ErrorInfo"):
        error.reason = detail.first[0].decode()
    elif type_url.endswith(b"/google.rpc.BadRequest"):
        path = _read(detail.first[0]).first[0].decode()
        error.field = re.sub(r"^(sampling|chat|constraint)\.", "", path)  # As the option is named.

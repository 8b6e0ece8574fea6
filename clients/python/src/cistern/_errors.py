"""The package's exceptions."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._results import Completion


class Error(Exception):
    """The base of them all. Raised itself when the server fails a valid request."""

    index: int | None = None
    """In a batch, the position of the prompt that failed."""

    field: str | None = None
    """The option at fault, or a place in one: "top_p", "tools[1].parameters"."""

    reason: str | None = None
    """The server's name for the error, such as "CONTEXT_LENGTH_EXCEEDED"."""


class InvalidRequestError(Error, ValueError):
    """A prompt or an option can never be served. The message starts with the field at fault."""


def invalid(field: str, problem: str) -> InvalidRequestError:
    error = InvalidRequestError(f"{field}: {problem}")
    error.field = field
    return error


class ParseError(Error, ValueError):
    """An answer in JSON was cut short, or its Pydantic class refused it."""

    result: "Completion"
    """What was generated. A choice that could not be parsed has None as its `parsed`."""


class AuthenticationError(Error):
    """The key is missing, wrong, or not good for this call."""


class UnavailableError(Error, ConnectionError):
    """The server is asleep, cannot be reached, or has exited."""


class DeadlineError(Error, TimeoutError):
    """A request took longer than the client's `timeout`."""


class ModelChangedError(Error):
    """The server has another model than a batch began with, or than `model_identity` names."""


class StartupError(Error):
    """A pipeline's server did not start. The message has the server's own."""


class ClosedError(Error):
    """The client was closed before or during the call."""

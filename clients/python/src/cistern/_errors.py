"""The package's exceptions."""


class Error(Exception):
    """The base of them all. Raised itself when the server fails a valid request."""

    index: int | None = None
    """In a batch, the position of the prompt that failed."""


class InvalidRequestError(Error, ValueError):
    """A prompt or an option can never be served. The message starts with the field at fault."""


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

"""The client of Cistern, an LLM inference server that stays inside its memory budget.

`pipeline` starts a server and `connect` joins one. `cistern.aio` has both for asyncio.
"""

import pkgutil

from . import aio
from ._client import Client, Stream, connect, pipeline
from ._errors import (
    AuthenticationError,
    ClosedError,
    DeadlineError,
    Error,
    InvalidRequestError,
    ModelChangedError,
    ParseError,
    StartupError,
    UnavailableError,
)
from ._options import BatchOptions, ConnectOptions, Message, Options, Prompt, Schema, ScoreOptions
from ._results import (
    Choice,
    Chunk,
    Completion,
    Logprob,
    ModelInfo,
    Score,
    Status,
    ToolCall,
    ToolCallDelta,
    Usage,
)

# Stubs that a program has generated from the proto are called `cistern.v1`. Do not hide them.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AuthenticationError",
    "BatchOptions",
    "Choice",
    "Chunk",
    "Client",
    "ClosedError",
    "Completion",
    "ConnectOptions",
    "DeadlineError",
    "Error",
    "InvalidRequestError",
    "Logprob",
    "Message",
    "ModelChangedError",
    "ModelInfo",
    "Options",
    "ParseError",
    "Prompt",
    "Schema",
    "Score",
    "ScoreOptions",
    "StartupError",
    "Status",
    "Stream",
    "ToolCall",
    "ToolCallDelta",
    "UnavailableError",
    "Usage",
    "aio",
    "connect",
    "pipeline",
]

"""A gRPC client for tests. `pb` and `pb_grpc` are generated from the public proto on import."""

import importlib
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
from grpc_tools import protoc

from tests.e2e.choices import DEADLINE_SECONDS, Choice, Position, Prompt
from tests.e2e.credentials import ANONYMOUS, Credentials

# Sampling under which a request's length, tokens and logprobs are all fixed.
GREEDY: Mapping[str, Any] = {"temperature": 0, "ignore_eos": True, "logprobs": 2}

# A client with these options takes in little more than it has read. To it, a stream with these
# fields is too large for the buffers on the way: it cannot finish unread, however long it is left.
SMALL_WINDOW: Mapping[str, int] = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
BULKY: Mapping[str, Any] = {**GREEDY, "logprobs": 20, "max_tokens": 1000}


def generate_modules(name: str) -> tuple[Any, Any]:
    """The messages and the stubs of a file under proto/, named as a module."""
    protos = Path(__file__).resolve().parents[2] / "proto"
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
        source = name.replace(".", "/") + ".proto"
        assert protoc.main(["protoc", f"-I{protos}", *outputs, source]) == 0
        sys.path.insert(0, folder)
        try:
            return (
                importlib.import_module(f"{name}_pb2"),
                importlib.import_module(f"{name}_pb2_grpc"),
            )
        finally:
            sys.path.remove(folder)


pb, pb_grpc = generate_modules("cistern.v1.inference")


def positions(logprobs: Iterable[Any]) -> list[Position]:
    return [
        Position(entry.token_id, entry.logprob, [(top.token_id, top.logprob) for top in entry.top])
        for entry in logprobs
    ]


def collect(parts: Iterable[Any]) -> list[Choice]:
    """Reads a stream to its end, and checks that each choice ends exactly once."""
    choices: dict[int, Choice] = {}
    prompt_logprobs: list[Position] = []
    for part in parts:
        if part.HasField("prompt_logprobs"):
            prompt_logprobs += positions(part.prompt_logprobs.logprobs)
            continue
        choice = choices.setdefault(part.index, Choice(prompt_logprobs=prompt_logprobs))
        assert choice.finish_reason is None, f"choice {part.index} went on after its end"
        choice.tokens += part.token_ids
        choice.text += part.text
        choice.logprobs += positions(part.logprobs)
        if part.finish_reason:
            name = pb.FinishReason.Name(part.finish_reason)
            choice.finish_reason = name.removeprefix("FINISH_REASON_").lower()
            choice.usage = part.usage
            if reason := part.WhichOneof("stop_reason"):
                choice.stop_reason = getattr(part, reason)
    assert all(choice.finish_reason for choice in choices.values()), "a choice never ended"
    return [choices[index] for index in range(len(choices))]


def error_of(call: Any) -> Any:
    """Reads a stream that must fail, and returns its grpc.RpcError."""
    try:
        for _ in call:
            pass
    except grpc.RpcError as error:
        return error
    raise AssertionError("the call succeeded")


def generate_request(prompt: Prompt, **fields: Any) -> Any:
    """`fields` are those of GenerateRequest and of its SamplingParams, side by side."""
    own = pb.GenerateRequest.DESCRIPTOR.fields_by_name
    return pb.GenerateRequest(
        **_prompt_field(prompt),
        **{name: value for name, value in fields.items() if name in own},
        sampling={name: value for name, value in fields.items() if name not in own},
    )


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, Sequence):
        return {"token_ids": prompt}
    return {"chat": prompt}


class _WithKey(
    grpc.UnaryUnaryClientInterceptor,  # type: ignore[misc]
    grpc.UnaryStreamClientInterceptor,  # type: ignore[misc]
    grpc.StreamStreamClientInterceptor,  # type: ignore[misc]
):
    def __init__(self, credentials: Credentials) -> None:
        self._metadata = list(credentials.headers.items())

    def _intercept(self, proceed: Any, details: Any, request: Any) -> Any:
        return proceed(details._replace(metadata=self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_stream = _intercept


def _open_channel(address: str, options: list[tuple[str, int]], credentials: Credentials) -> Any:
    if credentials.authority:
        own = credentials.identity
        paths = [credentials.authority, *([own.key, own.certificate] if own else [])]
        tls = grpc.ssl_channel_credentials(*(path.read_bytes() for path in paths))
        channel = grpc.secure_channel(address, tls, options)
    else:
        channel = grpc.insecure_channel(address, options)
    return grpc.intercept_channel(channel, _WithKey(credentials)) if credentials.key else channel


class Client:
    """One connection of its own. `inference` and `admin` are the plain stubs."""

    def __init__(
        self,
        address: str,
        options: Mapping[str, int] | None = None,
        credentials: Credentials = ANONYMOUS,
    ) -> None:
        settings = {
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": 0,
            "grpc.max_receive_message_length": -1,
            **(options or {}),
        }
        self.channel = _open_channel(address, list(settings.items()), credentials)
        self.inference = pb_grpc.InferenceServiceStub(self.channel)
        self.admin = pb_grpc.AdminServiceStub(self.channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.channel.close()

    def start(self, prompt: Prompt, timeout: float = DEADLINE_SECONDS, **fields: Any) -> Any:
        """Starts a Generate call and returns at once. Pass the call to `collect`, or cancel it."""
        return self.inference.Generate(generate_request(prompt, **fields), timeout=timeout)

    def finish(self, call: Any) -> Choice:
        (choice,) = collect(call)
        return choice

    def generate(self, prompt: Prompt, **fields: Any) -> Choice:
        return self.finish(self.start(prompt, **fields))

    def score(self, prompt: Prompt, timeout: float = DEADLINE_SECONDS, **fields: Any) -> Any:
        request = pb.ScoreRequest(**_prompt_field(prompt), **fields)
        return self.inference.Score(request, timeout=timeout)

    def tokenize(self, prompt: Prompt, **fields: Any) -> list[int]:
        request = pb.TokenizeRequest(**_prompt_field(prompt), **fields)
        return list(self.inference.Tokenize(request, timeout=DEADLINE_SECONDS).token_ids)

    def abort(self, request_id: str) -> int:
        request = pb.AbortRequest(request_id=request_id)
        return int(self.inference.Abort(request, timeout=DEADLINE_SECONDS).num_aborted)

    def flush_cache(self) -> int:
        reply = self.admin.FlushCache(pb.FlushCacheRequest(), timeout=DEADLINE_SECONDS)
        return int(reply.freed_blocks)

    def sleep(self) -> int:
        return int(self.admin.Sleep(pb.SleepRequest(), timeout=DEADLINE_SECONDS).freed_bytes)

    def wake(self) -> int:
        return int(self.admin.Wake(pb.WakeRequest(), timeout=DEADLINE_SECONDS).taken_bytes)

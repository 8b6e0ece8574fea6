"""What each method does, as coroutines. The two clients differ only in how they wait for them."""

import asyncio
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Generic, TypeVar

import grpc

from ._connection import Connection
from ._errors import ClosedError, Error, InvalidRequestError, ParseError, invalid
from ._options import BatchOptions, Options, PromptOptions, ScoreOptions, check_names
from ._prompts import PlainPrompt, is_conversation, plain_prompt
from ._proto import pb
from ._requests import RequestTemplate, blaming
from ._results import (
    Chunk,
    Completion,
    CompletionBuilder,
    Score,
    failed_completion,
    read_chunk,
    read_completion,
    read_score,
)
from ._schemas import add_parsed, parser_for

R = TypeVar("R")

# Twice the sequences of a default step, so that the engine stays full behind a slow prompt.
DEFAULT_WINDOW = 512

# One message for a reply is less work than one for each token, but the server must hold all of it.
MAX_WHOLE_REPLY_TOKENS = 8192


class Job(ABC, Generic[R]):
    """The same thing done to each prompt of a batch."""

    def __init__(self, connection: Connection, kind: Any, options: Mapping[str, Any]) -> None:
        fields = dict(options)
        window = fields.pop("window", None)
        self.window = DEFAULT_WINDOW if window is None else operator.index(window)
        if self.window < 1:
            raise invalid("window", f"must be at least 1, not {window}")
        self.shows_progress = bool(fields.pop("progress", None))
        self._keep_going = bool(fields.pop("keep_going", None))
        self._template = RequestTemplate(kind, fields)
        self._connection = connection
        self._is_model_pinned = bool(self._template.base.model_identity)
        self._model_lock = asyncio.Lock()

    def prepare(self, prompt: object, index: int | None) -> Coroutine[Any, Any, R]:
        """Copies the prompt now, on the caller's thread: its iterator may go on to change it."""
        plain: PlainPrompt | Error
        try:
            plain = self._plain(prompt)
        except Error as error:
            plain = error  # Raised in its turn, after the results before it.

        async def run() -> R:
            try:
                if isinstance(plain, Error):
                    raise plain
                if index is not None:
                    await self._pin_model()
                return await self._run(plain)
            except Error as error:
                if index is not None:
                    error.index = index
                    error.add_note(f"at prompt {index} of the batch")
                return self._recover(None if isinstance(plain, Error) else plain, error)

        return run()

    async def _pin_model(self) -> None:
        """Requests are retried across a restart, so each names the model that must answer it."""
        async with self._model_lock:
            if not self._is_model_pinned:
                self._template.base.model_identity = await self._connection.ask_for_model_identity()
                self._is_model_pinned = True

    def _plain(self, prompt: object) -> PlainPrompt:
        return plain_prompt(prompt)

    @abstractmethod
    async def _run(self, prompt: PlainPrompt) -> R: ...

    def _recover(self, prompt: PlainPrompt | None, error: Error) -> R:
        raise error


class Generating(Job[Completion]):
    _is_chat = False

    def __init__(self, connection: Connection, options: BatchOptions) -> None:
        check_names(options, BatchOptions.__annotations__)
        super().__init__(connection, pb.GenerateRequest, options)
        self._parse = parser_for(options)
        self._asks_whole = _suits_one_message(self._template.base, connection.info)

    def _plain(self, prompt: object) -> PlainPrompt:
        return plain_prompt(prompt, is_chat=self._is_chat)

    async def _run(self, prompt: PlainPrompt) -> Completion:
        request = self._template.fill(prompt)

        async def attempt() -> Completion:
            if self._asks_whole:
                try:
                    reply = await self._connection.complete(request)
                    return read_completion(request, prompt, reply)
                except grpc.RpcError as error:
                    # A server with little request memory may still have enough for a stream.
                    if error.code() != grpc.StatusCode.OUT_OF_RANGE:
                        raise
            builder = CompletionBuilder(request)
            await self._connection.generate(request, builder.add)
            return builder.build(prompt)

        return add_parsed(await self._connection.retrying(attempt), self._parse)

    def _recover(self, prompt: PlainPrompt | None, error: Error) -> Completion:
        # The other kinds are not this prompt's fault, and would fail all the rest as well.
        if not (self._keep_going and type(error) in (InvalidRequestError, ParseError, Error)):
            raise error
        if isinstance(error, ParseError):
            error.result["error"] = str(error)
            return error.result
        request = pb.GenerateRequest(chat={} if self._is_chat or is_conversation(prompt) else None)
        request.MergeFrom(self._template.base)
        return add_parsed(failed_completion(request, prompt, error), self._parse)


def _suits_one_message(request: Any, info: Any) -> bool:
    sampling = request.sampling
    max_tokens = sampling.max_tokens if sampling.HasField("max_tokens") else info.max_model_len
    return bool(
        info.HasField("takes_constraints")  # An older server has no Complete.
        and not (sampling.HasField("logprobs") or request.HasField("prompt_logprobs"))
        and max(sampling.n, 1) * max_tokens <= MAX_WHOLE_REPLY_TOKENS
    )


def mapping(connection: Connection, options: BatchOptions) -> Generating:
    """A map differs from a call only in showing its progress unless told not to."""
    job = Generating(connection, options)
    job.shows_progress |= options.get("progress") is None
    return job


class Chatting(Generating):
    _is_chat = True


class Scoring(Job[Score]):
    def __init__(self, connection: Connection, options: ScoreOptions) -> None:
        check_names(options, ScoreOptions.__annotations__)
        super().__init__(connection, pb.ScoreRequest, options)

    async def _run(self, prompt: PlainPrompt) -> Score:
        return read_score(prompt, await self._connection.ask("Score", self._template.fill(prompt)))


class Streaming:
    """One request, whose output is passed on as it comes."""

    def __init__(self, connection: Connection, prompt: object, options: Options) -> None:
        check_names(options, Options.__annotations__)
        template = RequestTemplate(pb.GenerateRequest, options)
        self._connection = connection
        self._prompt = plain_prompt(prompt)
        self._request = template.fill(self._prompt)
        self._parse = parser_for(options)
        self._builder = CompletionBuilder(self._request)
        self._has_ended = False

    async def run(self, on_chunk: Callable[[Chunk], None]) -> None:
        """Is retried only until its first chunk, which cannot be taken back."""
        has_begun = False

        def on_part(part: Any) -> None:
            nonlocal has_begun
            has_begun = True
            self._builder.add(part)
            on_chunk(read_chunk(self._request, part))

        await self._connection.retrying(
            lambda: self._connection.generate(self._request, on_part), lambda error: not has_begun
        )
        self._has_ended = True

    def result(self) -> Completion:
        if not self._has_ended:
            raise ClosedError("the stream did not reach its end")
        return add_parsed(self._builder.build(self._prompt), self._parse)


async def tokenize(connection: Connection, prompt: object, options: PromptOptions) -> list[int]:
    check_names(options, PromptOptions.__annotations__)
    request = RequestTemplate(pb.TokenizeRequest, options).fill(plain_prompt(prompt))
    return list((await connection.ask("Tokenize", request)).token_ids)


async def detokenize(connection: Connection, token_ids: Iterable[int], skip_special: bool) -> str:
    with blaming("token_ids", token_ids):
        ids = [operator.index(token) for token in token_ids]
        request = pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special)
    return str((await connection.ask("Detokenize", request)).text)

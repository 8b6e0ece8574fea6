"""What each method does, as coroutines. The two clients differ only in how they wait for them."""

import asyncio
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Generic, TypeVar

from ._connection import Connection
from ._errors import Error, InvalidRequestError
from ._options import BatchOptions, Options, PromptOptions, ScoreOptions, check_names
from ._prompts import PlainPrompt, plain_prompt
from ._proto import pb
from ._requests import RequestTemplate, blaming
from ._results import (
    Chunk,
    Completion,
    CompletionBuilder,
    Score,
    failed_completion,
    read_chunk,
    read_score,
)

R = TypeVar("R")

# Twice the sequences of a default step, so that the engine stays full behind a slow prompt.
DEFAULT_WINDOW = 512


class Job(ABC, Generic[R]):
    """The same thing done to each prompt of a batch."""

    def __init__(self, connection: Connection, kind: Any, options: Mapping[str, Any]) -> None:
        fields = dict(options)
        window = fields.pop("window", None)
        self.window = DEFAULT_WINDOW if window is None else operator.index(window)
        if self.window < 1:
            raise InvalidRequestError(f"window: must be at least 1, not {window}")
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
    def __init__(self, connection: Connection, options: BatchOptions) -> None:
        check_names(options, BatchOptions.__annotations__)
        super().__init__(connection, pb.GenerateRequest, options)

    async def _run(self, prompt: PlainPrompt) -> Completion:
        request = self._template.fill(prompt)

        async def attempt() -> Completion:
            builder = CompletionBuilder(request)
            await self._connection.generate(request, builder.add)
            return builder.build(prompt)

        return await self._connection.retrying(attempt)

    def _recover(self, prompt: PlainPrompt | None, error: Error) -> Completion:
        # The other kinds are not this prompt's fault, and would fail all the rest as well.
        if self._keep_going and type(error) in (InvalidRequestError, Error):
            return failed_completion(self._template.base, prompt, error)
        raise error


def mapping(connection: Connection, options: BatchOptions) -> Generating:
    """A map differs from a call only in showing its progress unless told not to."""
    job = Generating(connection, options)
    job.shows_progress |= options.get("progress") is None
    return job


class Chatting(Generating):
    def _plain(self, prompt: object) -> PlainPrompt:
        return plain_prompt(prompt, is_chat=True)


class Scoring(Job[Score]):
    def __init__(self, connection: Connection, options: ScoreOptions) -> None:
        check_names(options, ScoreOptions.__annotations__)
        super().__init__(connection, pb.ScoreRequest, options)

    async def _run(self, prompt: PlainPrompt) -> Score:
        return read_score(prompt, await self._connection.ask("Score", self._template.fill(prompt)))


def stream_request(prompt: object, options: Options) -> Any:
    check_names(options, Options.__annotations__)
    return RequestTemplate(pb.GenerateRequest, options).fill(plain_prompt(prompt))


async def stream(connection: Connection, request: Any, on_chunk: Callable[[Chunk], None]) -> None:
    """Is retried only until its first chunk, which cannot be taken back."""
    has_begun = False

    def on_part(part: Any) -> None:
        nonlocal has_begun
        has_begun = True
        on_chunk(read_chunk(request, part))

    await connection.retrying(
        lambda: connection.generate(request, on_part), lambda error: not has_begun
    )


async def tokenize(connection: Connection, prompt: object, options: PromptOptions) -> list[int]:
    check_names(options, PromptOptions.__annotations__)
    request = RequestTemplate(pb.TokenizeRequest, options).fill(plain_prompt(prompt))
    return list((await connection.ask("Tokenize", request)).token_ids)


async def detokenize(connection: Connection, token_ids: Iterable[int], skip_special: bool) -> str:
    with blaming("token_ids", token_ids):
        ids = [operator.index(token) for token in token_ids]
        request = pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special)
    return str((await connection.ask("Detokenize", request)).text)

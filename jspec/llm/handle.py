"""A submitted request, as its caller sees it."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, cast

from jspec._internal import _fork
from jspec.engine.request import EngineRequest
from jspec.llm.client import ChangeSignal, EngineClient
from jspec.llm.transcript import Transcript
from jspec.llm.waking import when_done
from jspec.text.results import Completion, Delta, raise_failures

Result = TypeVar("Result", Completion, list[Completion])


class RequestHandle(Generic[Result]):
    """What `LLM.submit` returns. Any number of threads and tasks may use it.

    `await request` gives its result, and `for` or `async for` its text in pieces, from the start.
    Ctrl-C during a wait cancels it, and so does cancelling a task that waits. Dropping it doesn't.

    Attributes:
        first_token_at: when any sample's first token came, by `time.perf_counter`; None until then.
    """

    def __init__(
        self, client: EngineClient, transcripts: Sequence[Transcript], is_list: bool, raises: bool
    ) -> None:
        self._client, self._is_list, self._raises = client, is_list, raises
        self._transcripts = {transcript.request: transcript for transcript in transcripts}
        self._unfinished = set(self._transcripts)
        self._lock = threading.RLock()  # over the transcripts
        self._growth, self._ending = ChangeSignal(), ChangeSignal()
        self._deltas: list[Delta] = []
        self._completions: list[Completion] = []
        self.first_token_at: float | None = None
        for request in self._transcripts:
            request.listener = self._listen

    @property
    def seed(self) -> int:
        """The one that it was given, or that was drawn for it."""
        return cast(int, next(iter(self._transcripts.values())).seed)

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return not self._unfinished

    def cancel(self) -> bool:
        """Ends it now. Its result has the tokens so far, and the finish reason "cancelled".

        Returns:
            False if it had ended already.
        """
        with self._lock:
            if not (unfinished := list(self._unfinished)):
                return False
            for request in unfinished:
                self._transcripts[request].cancel()
            # Routes come from the device, so the engine must end those requests first.
            self._unfinished = {request for request in unfinished if request.routes}
            self._announce()
        self._client.engine.cancel(unfinished)
        return True

    def result(self, timeout: float | None = None) -> Result:
        """What `generate` would return or raise.

        Raises:
            GenerationError: if the model's logits or the grammar failed it.
            TimeoutError: after `timeout` seconds. The request goes on.
        """
        ending = self._ending.next
        if not self.done():
            self._wait(ending, timeout)
        with self._lock:
            if not self._completions:
                self._completions = list(map(self._completion, self._transcripts.values()))
        result = cast(Result, self._completions if self._is_list else self._completions[0])
        if self._raises:
            raise_failures({0: result}, 1)
        return result

    def __await__(self) -> Generator[Any, None, Result]:
        async def result() -> Result:
            ending = self._ending.next
            if not self.done():
                await self._wait_async(ending)
            return self.result()

        return result().__await__()

    def __iter__(self) -> Iterator[str]:
        self._require_one_text()
        for item in self._deltas_and_waits():
            if isinstance(item, Future):
                self._wait(item)
            elif item.text:
                yield item.text

    async def __aiter__(self) -> AsyncIterator[str]:
        self._require_one_text()
        async for delta in self.deltas():
            if delta.text:
                yield delta.text

    async def deltas(self) -> AsyncIterator[Delta]:
        """Text, tokens and logprobs as they arrive, from the start, for all `n` samples."""
        for item in self._deltas_and_waits():
            if isinstance(item, Future):
                await self._wait_async(item)
            else:
                yield item

    def __repr__(self) -> str:
        tokens = sum(len(transcript.ids) for transcript in self._transcripts.values())
        return f"<RequestHandle: {'done' if self.done() else 'unfinished'}, {tokens} tokens>"

    def _completion(self, transcript: Transcript) -> Completion:
        try:
            return transcript.result()
        except Exception as error:
            if self._raises:
                raise
            return transcript.failure(error)

    def _require_one_text(self) -> None:
        if self._is_list:
            raise ValueError(
                "a request with n has several texts: submit each by itself to stream it, "
                "or use deltas"
            )

    def _deltas_and_waits(self) -> Iterator[Delta | Future[None]]:
        shown = 0
        while True:
            with self._lock:
                growth, is_done = self._growth.next, self.done()
                for sample, transcript in enumerate(self._transcripts.values()):
                    if delta := transcript.next_delta(sample):
                        self._deltas.append(delta)
                new, shown = self._deltas[shown:], len(self._deltas)
            yield from new
            if is_done:
                self.result()  # which raises if it failed
                return
            yield growth

    def _wait(self, change: Future[None], timeout: float | None = None) -> None:
        try:
            self._client.loop.wait(change, timeout)
        except TimeoutError:
            raise TimeoutError(f"the request is still going after {timeout} seconds") from None
        except KeyboardInterrupt:
            self.cancel()
            raise

    async def _wait_async(self, change: Future[None]) -> None:
        _fork.require_threads()
        if not self._client.loop.has_thread:
            return self._wait(change)
        try:
            await when_done(change)
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _listen(self, request: EngineRequest) -> None:
        with self._lock:
            if request in self._unfinished:
                self._transcripts[request].catch_up()
                if self.first_token_at is None and request.emitted:
                    self.first_token_at = time.perf_counter()
                if request.is_done:
                    self._unfinished.remove(request)
                self._announce()

    def _announce(self) -> None:
        self._growth.announce()
        if self.done():
            self._ending.announce()

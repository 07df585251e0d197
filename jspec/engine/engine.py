"""The one loop that every request goes through: schedule, run, record."""

import collections
import dataclasses
import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from jspec import _memory
from jspec.engine.kv_cache import OutOfPages
from jspec.engine.request import EngineRequest
from jspec.engine.runner import Output, Runner
from jspec.engine.scheduler import Batch, Scheduler
from jspec.engine.stats import Counters, EngineStats
from jspec.engine.weights import Models
from jspec.engine.worker import Worker, length_class

logger = logging.getLogger("jspec")


class Engine:
    """Any thread may call the methods above `step`. They leave a message for the next step.

    Attributes:
        on_message: called after each, to wake whoever takes the steps.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker, self._scheduler, self._counters = worker, Scheduler(), Counters()
        self.on_message: Callable[[], None] = lambda: None
        self.is_paused = False
        self._inbox: collections.deque[tuple[Callable[[], Any], Future[None]]] = collections.deque()
        self._unfinished: set[EngineRequest] = set()  # changes at once, ahead of the inbox
        self._runners: dict[Batch, Runner] = {}  # of the open batches
        self._grown: dict[EngineRequest, None] = {}  # since their listeners were last called
        self._ended: list[EngineRequest] = []

    def add(self, requests: Sequence[EngineRequest], models: Models) -> None:
        """`requests` have one key. `models` come along, since an idle engine holds no weights."""
        self._unfinished.update(added := tuple(requests))
        self._send(lambda: self._add(added, models))

    def cancel(self, requests: Iterable[EngineRequest]) -> None:
        if cancelled := [request for request in requests if request in self._unfinished]:
            self._unfinished.difference_update(cancelled)
            self._send(lambda: self._cancel(cancelled))

    def set_params(self, models: Models) -> Future[None]:
        """Running requests go on under these. The future is done once no step uses the old ones."""
        return self._send(lambda: self._load(models))

    def pause(self, frees_memory: bool = False) -> Future[None]:
        """The future is done once no step is under way."""

        def settle() -> None:
            self._notify_grown()
            if frees_memory:
                self._close_runners()
                self.worker.kv_cache.free()

        self.is_paused = True
        return self._send(settle)

    def resume(self) -> None:
        self.is_paused = False
        self.on_message()

    def warm_up(self, example: EngineRequest, count: int, models: Models) -> Future[None]:
        """For up to `count` requests like `example`, or shorter. Cancelling that one ends it."""

        def warm_up() -> None:
            self._load(models)
            self.worker.compiler.is_wanted = lambda: example in self._unfinished
            try:
                self.worker.warm_up(example, count)
            except BaseException:
                self._close_runners()  # it may have left the pool half written
                self.worker.forget()
                raise

        self._unfinished.add(example)
        return self._send(warm_up)

    def reset(self) -> Future[None]:
        """Cancels every request, and empties the KV cache."""
        self.is_paused = False
        self.cancel(list(self._unfinished))
        return self._send(self._drop_everything)

    def stats(self) -> EngineStats:
        batches = list(self._scheduler.batches.values())
        running = sum(one in self._unfinished for batch in batches for one in batch.running)
        waiting = max(len(self._unfinished) - running, 0)
        return self._counters.snapshot(running, waiting, self.is_paused, self.worker)

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or (self._scheduler.batches and not self.is_paused))

    def step(self) -> None:
        """Reads the inbox, and gives one batch its turn: some prefill, and a run of decoding."""
        self._read_inbox()
        if not self.is_paused and (batch := self._scheduler.next_batch()):
            try:
                with batch.key.jax_settings.applied():
                    self._advance(batch)
            except Exception as error:
                self._recover(batch, error)
        self._wrap_up()

    def abort(self, error: BaseException) -> None:
        """After a step that was cut short anywhere: every request fails, and the next one works."""
        scheduler, self._scheduler, self._runners = self._scheduler, Scheduler(), {}
        for batch in scheduler.batches.values():
            while batch.waiting:
                batch.running.append(batch.waiting.pop())
            for request in batch.running:
                request.finish("error", error)
                self._ended.append(request)
        self._drop_everything()

    def _advance(self, batch: Batch) -> None:
        self.worker.compiler.is_wanted = lambda: bool(self._unfinished)
        if self._retire(batch):
            return
        runner = self._runner_for(batch)
        self._scheduler.admit(batch, runner.capacity(len(batch)))
        runner.assign_rows()
        if batch.prefilling:
            self._notify_grown()
            self._within_memory(batch, lambda: runner.prefill(batch.prefill_chunks))
        self._within_memory(batch, runner.reserve)
        if batch.lacks_memory:
            self._close_runner(batch)  # or two batches could deadlock over memory
        elif not self._retire(batch) and batch.should_decode:
            run = runner.launch()
            with run.meanwhile():
                self._notify_grown()
            self._record(batch, run.outputs())
        self._retire(batch)

    def _within_memory(self, batch: Batch, take_pages: Callable[[], None]) -> None:
        """Preempts the youngest requests until enough pages are free."""
        while batch.running:
            try:
                return take_pages()
            except OutOfPages:
                self._notify_grown()  # a stop string may have ended it already
                youngest = batch.running[-1]
                self._runners[batch].release(youngest)
                if youngest.finish_reason:
                    self._end(youngest)
                    continue
                if youngest.is_prefilled:
                    self._counters.preemptions += 1
                    youngest.preempt()
                self._scheduler.pause_youngest(batch)

    def _record(self, batch: Batch, outputs: Iterable[Output]) -> None:
        for request, step, finish_reason in outputs:
            if step.tokens:
                # Even if a stop string has ended it meanwhile, its text must match its KV cache.
                request.append(step)
                if request.finish_reason is None:
                    self._counters.count_step(step, batch.key.scores)
                    self._grown[request] = None
            if finish_reason:
                request.finish(finish_reason)
        # Usually the text is dealt with during the next run. A stop string then takes effect a run
        # late, which wastes that run if no other row needs it, and could change their drafts.
        if len(batch.running) == 1 or batch.key.drafts_shape_output:
            self._notify_grown()

    def _retire(self, batch: Batch) -> bool:
        """Frees the rows of finished requests. Returns whether that closed the batch."""
        finished = [request for request in batch.running if request.finish_reason]
        for request in finished:
            if batch in self._runners:
                self._runners[batch].release(request)
            self._end(request)
        if finished:
            self._scheduler.requeue_if_drained(batch)
        return not self._scheduler.is_open(batch)

    def _runner_for(self, batch: Batch) -> Runner:
        if batch in self._runners and self._runners[batch].length < batch.length:
            self._runners[batch].keep_prefixes()
            self._close_runner(batch)
        if batch not in self._runners:
            self._runners[batch] = self.worker.open(batch)
        return self._runners[batch]

    def _close_runner(self, batch: Batch) -> None:
        if runner := self._runners.pop(batch, None):
            runner.close()
            for request in batch.running:
                self._counters.preemptions += request.is_prefilled
                request.preempt()

    def _close_runners(self) -> None:
        for batch in list(self._runners):
            self._close_runner(batch)

    def _recover(self, batch: Batch, error: Exception) -> None:
        """A failed step doesn't say which request caused it, so each is retried alone."""
        traceback.clear_frames(error.__traceback__)  # they hold the KV cache
        # What was computed from a failed result would fail in turn, and batches share pages.
        self._close_runners()
        self.worker.forget()
        self.worker.forget_lengths()  # the cause may be that such rows don't fit
        is_alone = len(batch) == 1
        for request in batch.served:
            length = self.worker.length_for([request])
            if request not in self._unfinished:
                request.finish("cancelled")
            elif request.key.owner is request or (is_alone and length >= batch.length):
                request.finish("error", _memory.as_memory_error(error))
            if request.finish_reason:
                self._end(request)
            else:
                logger.info("a step failed with %r, so one of its requests goes on alone", error)
                self._scheduler.remove(request)
                request.key = dataclasses.replace(request.key, owner=request)
                self._scheduler.add(request, length)
            self.worker.forget_lengths()

    def _add(self, requests: Sequence[EngineRequest], models: Models) -> None:
        try:
            self._load(models)
            length = self.worker.length_for(requests)
            key = requests[0].key
            if not models.can_page(key.rule):
                key = dataclasses.replace(key, longest=length_class(length))
            self._scheduler.batches.get(key)  # comparing a user's processors may raise
        except Exception as error:
            for request in requests:
                request.finish("error", error)
        for request in requests:
            if not request.budget:
                request.finish("length")
            if request.finish_reason:
                self._ended.append(request)
            else:
                request.key = key
                self._scheduler.add(request, length)

    def _cancel(self, requests: Sequence[EngineRequest]) -> None:
        """Running requests free their rows in their batch's next turn."""
        for request in requests:
            request.finish("cancelled")
            batch = self._scheduler.batches.get(request.key)
            if batch and request in batch.waiting:
                self._end(request)

    def _load(self, models: Models) -> None:
        if self.worker.is_stale(models):
            self._close_runners()
        self.worker.load(models)

    def _drop_everything(self) -> None:
        self._close_runners()
        for batch in list(self._scheduler.batches.values()):
            self._retire(batch)
        self.worker.forget()
        self._wrap_up()

    def _end(self, request: EngineRequest) -> None:
        self._scheduler.remove(request)
        self._ended.append(request)

    def _wrap_up(self) -> None:
        """Results go out last, so that whoever waits for one finds its memory free again."""
        for batch in [batch for batch in self._runners if not self._scheduler.is_open(batch)]:
            self._close_runner(batch)
        self.worker.compiler.is_wanted = None
        if not self._scheduler.batches:
            self.worker.rest()
        ended, self._ended = self._ended, []
        self._unfinished.difference_update(ended)
        for request in ended:
            self._counters.count_end(request)
            self._grown.pop(request, None)
            request.is_done = True
            _notify(request)
            request.listener = None
        self._counters.log_now_and_then(self.stats)

    def _notify_grown(self) -> None:
        grown, self._grown = self._grown, {}
        for request in grown:
            _notify(request)

    def _send(self, message: Callable[[], Any]) -> Future[None]:
        self._inbox.append((message, reply := Future[None]()))
        self.on_message()
        return reply

    def _read_inbox(self) -> None:
        """Handles only the messages already queued, so that a stream of them can't starve steps."""
        for _ in range(len(self._inbox)):
            message, reply = self._inbox.popleft()
            try:
                message()
            except BaseException as error:
                reply.set_exception(error)
                if not isinstance(error, Exception):
                    raise
            else:
                reply.set_result(None)


def _notify(request: EngineRequest) -> None:
    try:
        if request.listener:
            request.listener(request)
    except Exception as error:
        request.finish("error", error)

"""The one loop that every request goes through: schedule, run, record."""

import collections
import contextlib
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from jspec._internal import _memory
from jspec.engine.launched import LaunchedStep
from jspec.engine.models import Models
from jspec.engine.request import EngineRequest
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.stats import Counters, EngineStats
from jspec.engine.worker import Worker

logger = logging.getLogger("jspec")


class Engine:
    """Takes the steps of one replica.

    Any thread may call the methods above `step`. They leave a message for the next step.

    Attributes:
        on_message: called after each, to wake whoever takes the steps.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker, self._counters = worker, Counters()
        self._scheduler = Scheduler(worker.settings.batch_size, worker.history)
        self.on_message: Callable[[], None] = lambda: None
        self.is_paused = False
        self._inbox: collections.deque[tuple[Callable[[], Any], Future[None]]] = collections.deque()
        self._cancelled: collections.deque[EngineRequest] = collections.deque()
        self._unfinished: set[EngineRequest] = set()  # changes at once, ahead of the inbox
        self._runner: Runner | None = None
        self._in_flight: LaunchedStep | None = None
        self._suspects: Sequence[EngineRequest] = ()  # should the present work fail; else all
        self._ended: list[EngineRequest] = []
        self._adapters: object = None  # the `Models.adapters` that the worker holds

    def add(self, requests: Sequence[EngineRequest], models: Models) -> None:
        """`requests` have one key. `models` come along, since an idle engine holds no weights."""
        self._unfinished.update(added := tuple(requests))
        self._send(lambda: self._add(added, models))

    def cancel(self, requests: Iterable[EngineRequest]) -> None:
        if cancelled := [request for request in requests if request in self._unfinished]:
            self._unfinished.difference_update(cancelled)
            self._cancelled.extend(cancelled)
            self._send(self._end_cancelled)

    def set_params(self, models: Models) -> Future[None]:
        """Running requests go on under these. The future is done once no step uses the old ones."""
        return self._send(lambda: self._load(models))

    def pause(self, frees_memory: bool = False) -> Future[None]:
        """The future is done once no step is under way."""

        def come_to_rest() -> None:
            self._finish_step()
            if frees_memory:
                self._close_runner()
                self.worker.free()

        self.is_paused = True
        return self._send(come_to_rest)

    def resume(self) -> None:
        self.is_paused = False
        self.on_message()

    def warm_up(self, example: EngineRequest, models: Models) -> Future[None]:
        """For any number of requests like this one. Cancelling it ends that."""

        def warm_up() -> None:
            self._load(models)
            self._finish_step()
            if self._runner and not self.worker.suits([example]):
                self._close_runner()
            self.worker.compiler.is_wanted = lambda: example in self._unfinished
            with example.key.jax_settings.applied():
                self.worker.warm_up(example)

        self._unfinished.add(example)
        return self._send(warm_up)

    def reset(self) -> Future[None]:
        """Cancels every request, and empties the KV cache and the history."""
        self.is_paused = False
        self.cancel(list(self._unfinished))
        return self._send(self._drop_everything)

    def stats(self) -> EngineStats:
        running = sum(one in self._unfinished for one in self._scheduler.running.copy())
        waiting = max(len(self._unfinished) - running, 0)
        owners = self.worker, self._scheduler
        return self._counters.snapshot(running, waiting, self.is_paused, *owners)

    @property
    def load(self) -> int:
        """How many requests are unfinished."""
        return len(self._unfinished)

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or (self._scheduler.has_requests and not self.is_paused))

    def step(self) -> None:
        """Launches the next step, and records the last one while the device works on that."""
        # Weights that changed often enough would keep a long prompt from ever decoding.
        if self.is_paused or not self._scheduler.is_starved:
            self._read_inbox()
        self._end_cancelled()
        if not self.is_paused:
            with self._recovering():
                self._advance()
        self._wrap_up()

    def abort(self, error: BaseException) -> None:
        """After a step that was cut short anywhere: every request fails, and the next one works."""
        self._runner = self._in_flight = None
        for request in self._scheduler.abandon():
            request.finish("error", error)
            self._ended.append(request)
        self._drop_everything()

    def _advance(self) -> None:
        scheduler = self._scheduler
        self.worker.compiler.is_wanted = lambda: bool(self._unfinished)
        has_newcomers = scheduler.fill_rows()
        if not scheduler.running:
            return
        with scheduler.running[0].key.jax_settings.applied():
            runner = self._runner_for(scheduler.running, has_newcomers)
            launched, self._suspects = None, ()
            plan, timer = scheduler.schedule(), self.worker.compiler.timer
            if scheduler.has_lacked_pages and self.worker.settings.kv_cache_bytes is None:
                _memory.note_full_kv_cache()
            if timer:
                # A step's time includes the wait for the one before it.
                waits_for_prefill = self._in_flight and self._in_flight.plan.chunks
                timer.begin_step(is_timed=bool(plan and not (plan.chunks or waits_for_prefill)))
            if plan:
                # So that a failure is its own, or its time.
                is_alone = plan.started[0].is_isolated or bool(timer and timer.waits)
                if is_alone:
                    self._record()
                self._suspects = plan.started
                launched = runner.launch(plan, self._record)
                scheduler.launched(plan)
            self._record()
            self._in_flight = launched
            if launched and (launched.must_be_awaited or is_alone):
                self._record()
            self._retire()

    def _record(self) -> None:
        """Waits for the step in flight, if there is one."""
        if (step := self._in_flight) is None or self._runner is None:
            return
        suspects, self._suspects, self._in_flight = self._suspects, step.plan.started, None
        for request, new, finish_reason in self._runner.outputs(step):
            is_wanted = request.finish_reason is None
            if new is not None:
                # Even if a stop string has ended it meanwhile, its text must match its KV cache.
                request.append(new)
            if finish_reason:
                request.finish(finish_reason)
            if new is not None and is_wanted:
                self._counters.count_step(new)
                _notify(request)
        for request in step.plan.requests:
            request.steps_in_flight -= 1
        self._suspects = suspects

    def _retire(self) -> None:
        scheduler = self._scheduler
        finished = [one for one in scheduler.running if one.finish_reason]
        for request in (request for request in finished if not request.steps_in_flight):
            scheduler.save_notes(request)
            self._end(request)
        if finished and self._runner:
            self._runner.retain(scheduler.keys)

    def _runner_for(self, running: list[EngineRequest], has_newcomers: bool) -> Runner:
        if self._runner and has_newcomers and not self.worker.suits(running):
            self._record()
            self._save_routes()
            self._close_runner()
        if self._runner is None:
            self._suspects = [max(running, key=lambda request: request.most_tokens)]
            self._runner = self.worker.open(running)
            self._scheduler.pool = self._runner.pool
        return self._runner

    def _close_runner(self) -> None:
        """No step may be in flight. The pool must be freed next, if any request had pages."""
        self._runner = None
        self._scheduler.detach()

    def _finish_step(self) -> None:
        """Records the step in flight, so that none is under way."""
        if self._scheduler.running:
            with self._recovering(), self._scheduler.running[0].key.jax_settings.applied():
                self._record()
                self._retire()
                self._save_routes()

    def _save_routes(self) -> None:
        for request in self._scheduler.running:
            self._scheduler.save_routes(request)

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the KV cache
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        """A failed step doesn't say which request caused it, so each is retried alone."""
        suspects = [
            one for one in self._suspects or self._scheduler.running if not one.finish_reason
        ]
        is_clear = len(suspects) == 1 and (
            self._in_flight is None or len(self._scheduler.running) == 1
        )
        self._in_flight = None
        error, given = _memory.as_memory_error(error), error
        if error is not given and self.worker.shrink(self._scheduler.running):
            logger.info("the device ran out of memory, so the KV cache shrinks")
            suspects = []
        self._close_runner()
        self.worker.forget()
        for request in suspects:
            if request not in self._unfinished:
                request.finish("cancelled")
            elif is_clear or request.is_isolated:
                request.finish("error", error)
                self.worker.regrow()
            else:
                logger.info("a step failed with %r, so one of its requests goes on alone", error)
                self._scheduler.isolate(request)
        self._retire()

    def _add(self, requests: Sequence[EngineRequest], models: Models) -> None:
        try:
            self._load(models, requests)
            _ = requests[0].key in self._scheduler.keys  # comparing a user's processors may raise
            requests = self.worker.in_order(requests)
        except Exception as error:
            for request in requests:
                request.finish("error", error)
        for request in requests:
            if not request.budget:
                request.finish("length")
            if request.finish_reason:
                self._ended.append(request)
            else:
                self._scheduler.add(request)

    def _end_cancelled(self) -> None:
        """Running requests free their rows after their last step."""
        while self._cancelled:
            (request := self._cancelled.popleft()).finish("cancelled")
            if request in self._scheduler.waiting:
                self._end(request)
        if self.is_paused:
            self._finish_step()

    def _load(self, models: Models, newcomers: Sequence[EngineRequest] = ()) -> None:
        if self.worker.is_stale(models):
            self._finish_step()
            if self._runner and self._scheduler.running and self.worker.is_continued_by(models):
                self._go_on_under(models)
            else:
                self._close_runner()
        self.worker.load(models)
        self._load_adapters(models, newcomers)

    def _load_adapters(self, models: Models, newcomers: Sequence[EngineRequest]) -> None:
        """Requests move on to their adapter's latest version, and keep one that was removed."""
        scheduler, requests = self._scheduler, newcomers
        held = dict(models.adapters)
        has_stray = any(one.adapter and one.adapter.identity not in held for one in newcomers)
        if models.adapters is not self._adapters or has_stray:
            requests = [*scheduler.running, *scheduler.waiting, *newcomers]
            for adapter in filter(None, (request.adapter for request in requests)):
                held.setdefault(adapter.identity, adapter)
            self._adapters = None
            self.worker.adapters.hold(held.values(), models.target)
            self._adapters = models.adapters
        for request in requests:
            if (old := request.adapter) and (new := held[old.identity]) is not old:
                if request.page_table:
                    self._finish_step()
                if request.page_table and (new.lineage != old.lineage or request.is_scored):
                    scheduler.restart([request])
                request.adapter = new

    def _go_on_under(self, models: Models) -> None:
        """A new runner takes over the pool, with the KV cache that older weights have written."""
        scheduler, pool = self._scheduler, self.worker.pool
        self.worker.load(models, keeps_pool=True)
        scheduler.outdate_cache()
        with self._recovering(), scheduler.running[0].key.jax_settings.applied():
            self._runner = self.worker.open(scheduler.running)
            if self._runner.pool is not pool:  # the new weights are laid out otherwise
                scheduler.detach()
                scheduler.pool = self._runner.pool

    def _drop_everything(self) -> None:
        self._finish_step()
        self._close_runner()
        self.worker.forget()
        self.worker.history.forget()
        self._wrap_up()

    def _end(self, request: EngineRequest) -> None:
        self._scheduler.remove(request)
        self._ended.append(request)

    def _wrap_up(self) -> None:
        """Results go out last, so that whoever waits for one finds its memory free again."""
        self.worker.compiler.is_wanted, self._suspects = None, ()
        if not self._scheduler.has_requests:
            if timer := self.worker.compiler.timer:
                timer.begin_step(is_timed=False)
            self._in_flight = None
            self._close_runner()
            self.worker.rest()
        ended, self._ended = self._ended, []
        self._unfinished.difference_update(ended)
        for request in ended:
            self._counters.count_end(request)
            request.is_done = True
            _notify(request)
            request.listener = None
        self._counters.log_now_and_then(self.stats)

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

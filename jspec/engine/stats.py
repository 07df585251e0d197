"""The engine's statistics: `LLM.stats`, and the `jspec` logger."""

import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from jspec.engine.request import EngineRequest, StepRecord
from jspec.engine.scheduler import Scheduler
from jspec.engine.worker import Worker

logger = logging.getLogger("jspec")

_LOG_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class EngineStats:
    """An `LLM` at one moment. Counts run from when it was made. Each sample is a request.

    Attributes:
        running: the requests that have a row.
        waiting: those that have none yet.
        finished: those that have ended by themselves.
        cancelled: those that were cancelled.
        failed: those that ended with an error.
        finish_reasons: how many have ended with each.
        paused: whether `pause` is in force.
        weight_version: the `version` of the latest `set_params`, which by default counts them.
        generated_tokens: in all outputs.
        steps: summed over requests, so that tokens divided by this are the tokens a step.
        prompt_tokens: in the prompts that have been prefilled.
        cached_tokens: those of them that hit the prefix cache.
        preemptions: how often a request has lost its KV cache and been prefilled again.
        kv_cache_bytes: allotted. A CPU gives it memory only where it has been written to.
        kv_cache_used_bytes: what running requests hold of that. A shared page counts once.
        prefix_cache_bytes: in use for text that later prompts may begin with.
        drafted: by drafter, the drafts that were scored.
        accepted: by drafter, those that were emitted.
        drafted_steps: the `steps` that scored any draft.
        accepted_by_depth: of those, how many accepted a draft at depth 1, 2, ...
        drafting_off: why the latest steps had no drafts, or None if they had.
        compiling: the programs that are being compiled.
        compilations: the programs that have been compiled or read from disk, those included.
        compile_seconds: for which steps have waited for them.
    """

    running: int
    waiting: int
    finished: int
    cancelled: int
    failed: int
    finish_reasons: dict[str, int]
    paused: bool
    weight_version: int
    generated_tokens: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    preemptions: int
    kv_cache_bytes: int
    kv_cache_used_bytes: int
    prefix_cache_bytes: int
    drafted: dict[str, int]
    accepted: dict[str, int]
    drafted_steps: int
    accepted_by_depth: dict[int, int]
    drafting_off: str | None
    compiling: tuple[str, ...]
    compilations: int
    compile_seconds: float

    @property
    def acceptance_by_drafter(self) -> dict[str, float]:
        """Of each drafter's drafts, the share that was accepted."""
        return {name: self.accepted.get(name, 0) / count for name, count in self.drafted.items()}

    @property
    def prefix_hit_rate(self) -> float:
        """The share of the prompts' tokens that hit the prefix cache."""
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def kv_cache_usage(self) -> float:
        """The share of the KV cache that running requests hold."""
        return self.kv_cache_used_bytes / max(self.kv_cache_bytes, 1)

    def __str__(self) -> str:
        rates = [f"{name} {rate:.0%}" for name, rate in self.acceptance_by_drafter.items()]
        parts = [
            f"{self.running} running, {self.waiting} waiting" + ", paused" * self.paused,
            f"{self.generated_tokens} tokens in {self.steps} steps",
            f"KV cache {self.kv_cache_usage:.0%} of {self.kv_cache_bytes / 1e6:.0f} MB",
            f"prefix hits {self.prefix_hit_rate:.0%}",
            rates and f"accepted: {', '.join(rates)}",
            self.drafting_off and f"no drafts: {self.drafting_off}",
            self.compiling and f"compiling {', '.join(self.compiling)}",
        ]
        return "; ".join(part for part in parts if isinstance(part, str))


def combined(replicas: Sequence[EngineStats]) -> EngineStats:
    """Counts add up, and drafting is off if it is off on them all."""
    fields = (field.name for field in dataclasses.fields(EngineStats))
    each = {name: [getattr(one, name) for one in replicas] for name in fields}

    def by_key(counts: list[dict[Any, int]]) -> dict[Any, int]:
        names = dict.fromkeys(name for own in counts for name in own)
        return {name: sum(own.get(name, 0) for own in counts) for name in names}

    combine: dict[str, Callable[[list[Any]], Any]] = {
        "paused": all,
        "weight_version": min,
        **dict.fromkeys(["finish_reasons", "drafted", "accepted", "accepted_by_depth"], by_key),
        "drafting_off": lambda reasons: reasons[0] if all(reasons) else None,
        "compiling": lambda names: tuple(itertools.chain(*names)),
        "compile_seconds": max,
    }
    return EngineStats(**{name: combine.get(name, sum)(values) for name, values in each.items()})


class Counters:
    def __init__(self) -> None:
        self._tokens = self._steps = self._drafted_steps = 0
        self._endings: collections.Counter[str] = collections.Counter()
        self._drafted: collections.Counter[str] = collections.Counter()
        self._accepted: collections.Counter[str] = collections.Counter()
        self._accepted_by_depth: collections.Counter[int] = collections.Counter()
        self._logged_at = time.monotonic()

    def count_step(self, step: StepRecord) -> None:
        self._tokens += len(step.tokens)
        self._steps += 1
        if step.offered:
            self._drafted.update(step.offered)
            self._accepted.update(step.guessers)
            self._drafted_steps += 1
            for depth in range(1, step.depth + 1):
                self._accepted_by_depth[depth] += depth <= len(step.guessers)

    def count_end(self, request: EngineRequest) -> None:
        self._endings[str(request.finish_reason)] += 1
        logger.debug(
            "a request ended with %r after %d tokens", request.finish_reason, request.emitted
        )

    def snapshot(
        self, running: int, waiting: int, paused: bool, worker: Worker, scheduler: Scheduler
    ) -> EngineStats:
        """From any thread, without waiting for the step that is under way."""
        endings, usage = collections.Counter(dict(self._endings)), worker.usage()
        cancelled, failed = endings["cancelled"], endings["error"]
        return EngineStats(
            running=running,
            waiting=waiting,
            finished=endings.total() - cancelled - failed,
            cancelled=cancelled,
            failed=failed,
            finish_reasons=dict(endings),
            paused=paused,
            weight_version=worker.weight_version,
            generated_tokens=self._tokens,
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            kv_cache_bytes=usage.bytes,
            kv_cache_used_bytes=usage.used_bytes,
            prefix_cache_bytes=usage.prefix_bytes,
            drafted=dict(self._drafted),
            accepted=dict(self._accepted),
            drafted_steps=self._drafted_steps,
            accepted_by_depth=dict(self._accepted_by_depth),
            drafting_off=worker.experience.off_because,
            compiling=worker.compiler.compiling,
            compilations=worker.compiler.compilations,
            compile_seconds=worker.compiler.waited,
        )

    def log_now_and_then(self, stats: Callable[[], EngineStats]) -> None:
        if time.monotonic() > self._logged_at + _LOG_SECONDS and logger.isEnabledFor(logging.INFO):
            self._logged_at = time.monotonic()
            logger.info("%s", stats())

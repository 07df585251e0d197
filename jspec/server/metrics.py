"""`/metrics`. A figure that vLLM has too bears its name there, so that routers can read it."""

import collections
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jspec.server.reply import FINISH_REASONS
from jspec.server.served import ServedModel

_SECONDS = [0.01 * 2**power for power in range(17)]
# Each has a field of `EngineStats`, and a description.
_GAUGES = {
    "vllm:num_requests_running": ("running", "Samples that have a row in a batch."),
    "vllm:num_requests_waiting": ("waiting", "Samples that wait for a row."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "The share of the KV cache in use, up to 1."),
    "jspec:kv_cache_bytes": ("kv_cache_bytes", "The size of the KV cache."),
    "jspec:weight_version": ("weight_version", "That of the latest weights."),
    "jspec:paused": ("paused", "1 while the engine is paused."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Tokens in the prompts that were prefilled."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens in all answers."),
    "vllm:num_preemptions": ("preemptions", "How often a sample has lost its KV cache."),
    "vllm:spec_decode_num_drafts": ("drafted_steps", "Steps with drafts, summed over samples."),
    "jspec:request_cancelled": ("cancelled", "Samples that were cancelled."),
    "jspec:request_failed": ("failed", "Samples that ended with an error."),
    "jspec:steps": ("steps", "Passes of the target, summed over samples."),
    "jspec:compilations": ("compilations", "Programs compiled, or read from disk."),
}
_PREFIX_COUNTERS = {
    "vllm:prefix_cache_queries": ("prompt_tokens", "Tokens looked for in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
}
_BY_DRAFTER = {
    "vllm:spec_decode_num_draft_tokens": ("drafted", "Drafts that were scored."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted", "Drafts that were accepted."),
}


class Metrics(Collector):
    def __init__(self, served: ServedModel) -> None:
        self._served, self._registry = served, CollectorRegistry()
        self._registry.register(self)
        self._first_token = self._histogram("time_to_first_token", "To an answer's first token.")
        self._latency = self._histogram("e2e_request_latency", "To the end of an answer.")

    def observe(self, arrived_at: float, first_token_at: float | None) -> None:
        """For a request that has just been answered."""
        self._latency.observe(time.perf_counter() - arrived_at)
        if first_token_at is not None:
            self._first_token.observe(first_token_at - arrived_at)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, model = self._served.llm.stats(), self._served.name
        counters = _COUNTERS | (_PREFIX_COUNTERS if self._served.reports_cached_tokens else {})
        for kind, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, counters):
            for name, (field, description) in table.items():
                family = kind(name, description, labels=["model_name"])
                family.add_metric([model], getattr(stats, field))
                yield family
        for name, (field, description) in _BY_DRAFTER.items():
            counts = dict.fromkeys(stats.drafted, 0) | getattr(stats, field)
            yield self._counter_by("drafter", name, description, counts)

        endings = collections.Counter(dict.fromkeys(FINISH_REASONS.values(), 0))
        for reason, count in stats.finish_reasons.items():
            endings[FINISH_REASONS[reason]] += count
        description = "Samples that have ended."
        yield self._counter_by("finished_reason", "vllm:request_success", description, endings)

        accepted = {str(depth - 1): n for depth, n in sorted(stats.accepted_by_depth.items())}
        name, description = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted, by depth."
        yield self._counter_by("position", name, description, accepted)

    def _counter_by(
        self, label: str, name: str, description: str, counts: Mapping[str, int]
    ) -> Metric:
        counter = CounterMetricFamily(name, description, labels=["model_name", label])
        for value, count in counts.items():
            counter.add_metric([self._served.name, value], count)
        return counter

    def _histogram(self, name: str, description: str) -> Histogram:
        labels, registry = ["model_name"], self._registry
        each = Histogram(
            f"vllm:{name}_seconds", description, labels, registry=registry, buckets=_SECONDS
        )
        return each.labels(self._served.name)

"""The totals that `jspec generate` reports after a job."""

import time

from jspec.text.results import Completion


class Summary:
    """Totals over the results that this run wrote, timed from its construction."""

    def __init__(self) -> None:
        self.failures = 0
        self._results = self._tokens = self._steps = self._drafted = self._accepted = 0
        self._start = time.perf_counter()

    def add(self, result: Completion) -> None:
        self.failures += bool(result.error)
        self._results += 1
        self._tokens += result.stats.tokens
        self._steps += result.stats.steps
        self._drafted += result.stats.drafted
        self._accepted += result.stats.accepted

    def line(self, compile_seconds: float) -> str:
        seconds = time.perf_counter() - self._start
        parts = [f"{self._results} result{'s' * (self._results != 1)}"]
        if self.failures:
            parts[0] += f", {self.failures} failed"
        if self._steps:
            parts.append(
                f"{self._tokens} tokens in {seconds:.1f} s ({compile_seconds:.1f} s compiling), "
                f"{self._tokens / seconds:.1f} a second, {self._tokens / self._steps:.2f} a step"
            )
        if self._drafted:
            share = self._accepted / self._drafted
            parts.append(f"{self._accepted} of {self._drafted} drafts accepted ({share:.0%})")
        return "; ".join(parts)

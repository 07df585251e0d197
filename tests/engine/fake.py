"""An engine with no device. A token is a hash of the text before it and the weights' version."""

import math
import zlib
from types import SimpleNamespace

import numpy as np

from jspec.engine.compile import Compiler
from jspec.engine.engine import Engine
from jspec.engine.kv_cache import OutOfPages
from jspec.engine.request import BatchKey, EngineRequest, Step
from jspec.engine.runner import LaunchedRun, Output
from jspec.engine.weights import Models
from jspec.engine.worker import Worker

CHUNK, POISON = 4, 999
KEYS = [BatchKey(end_tokens=n) for n in range(8)]


def next_token(text, version):
    return zlib.crc32(np.asarray(text, np.int32).tobytes(), version) % 100


def models(version=0):
    return Models(SimpleNamespace(max_length=None), version=version, stamp=object())


class FakeRunner(LaunchedRun):
    """Its KV cache is a copy of each row's text, from which it decodes."""

    def __init__(self, worker, batch):
        self.worker, self.batch, self.length = worker, batch, batch.length
        self.version, self.cached, self.rows = worker.weight_version, {}, 0
        worker.runners.append(self)

    def capacity(self, wanted):
        others = sum(runner.rows for runner in self.worker.runners if runner is not self)
        return min(max(wanted, self.rows), self.worker.batch_size, self.worker.memory - others)

    def assign_rows(self):
        self.rows = max(self.rows, len(self.batch.running))
        self.cached = {request: self.cached.get(request, []) for request in self.batch.running}
        assert all(request.most_tokens <= self.length for request in self.cached)

    def prefill(self, chunks):
        for request in self.batch.prefilling:
            cached = self.cached[request]
            while chunks > 0 and len(cached) < request.length:
                cached += request.text[len(cached) :][:CHUNK].tolist()
                chunks -= 1
                self.worker.log.append(("prefill", [request]))
            request.is_prefilled = len(cached) == request.length

    def reserve(self):
        if sum(map(len, self.cached.values())) > self.worker.most_cached:
            raise OutOfPages

    def launch(self):
        self.worker.log.append(("decode", [one for one in self.cached if one.is_prefilled]))
        return self

    def outputs(self):
        active = [request for request in self.cached if request.is_prefilled]
        if any(request.prompt[0] == POISON and request.emitted == 1 for request in active):
            raise RuntimeError("poisoned")
        for request in active:
            self.cached[request].append(token := next_token(self.cached[request], self.version))
            reason = "length" if request.emitted + 1 == request.budget else None
            yield Output(request, Step([token], weight_version=self.version), reason)

    def release(self, request):
        self.cached.pop(request, None)

    def keep_prefixes(self):
        pass

    def close(self):
        self.worker.runners.remove(self)


class FakeWorker(Worker):
    """`memory` is the rows of all batches together, and `most_cached` the tokens of each."""

    most_cached = math.inf

    def __init__(self, first, batch_size, memory):
        super().__init__(first, Compiler(None), batch_size, prefix_bytes=0)
        self.memory, self.runners, self.log = memory, [], []

    def open(self, batch):
        return FakeRunner(self, batch)


class FakeEngine(Engine):
    def __init__(self, batch_size=2, memory=99):
        self.models = models()
        super().__init__(FakeWorker(self.models, batch_size, memory))

    def call(self, *budgets, prompt=(1, 2), key=0, listener=None):
        """Adds a request for each budget."""
        shared = {"prompt": np.array(prompt, np.int32), "key": KEYS[key], "call": object()}
        requests = [EngineRequest(**shared, budget=budget, listener=listener) for budget in budgets]
        self.add(requests, self.models)
        return requests

    def update(self):
        self.models = models(self.models.version + 1)
        return self.set_params(self.models)

    def run(self, until=lambda: False, most=10_000):
        """Returns how many steps that took."""
        for steps in range(most):
            if until() or not self.has_work:
                return steps
            self.step()
        raise AssertionError(f"still going after {most} steps")


def versions(request):
    return [step.weight_version for step in request.unread]


def is_right(request):
    """Whether each token follows from the text before it, under the weights that it names."""
    start, text = len(request.prompt), request.text
    expected = [next_token(text[: start + n], own) for n, own in enumerate(versions(request))]
    return text[start:].tolist() == expected

"""An engine with no device. A token is a hash of the text before it and the weights' version."""

import zlib
from types import SimpleNamespace

import numpy as np

from jspec.engine.compile import Compiler
from jspec.engine.engine import Engine
from jspec.engine.kv.pages import PageManager
from jspec.engine.kv.pool import PoolUsage
from jspec.engine.layout import EngineSettings
from jspec.engine.models import Models
from jspec.engine.request import BatchKey, EngineRequest, StepOutput, StepRecord
from jspec.engine.worker import Worker
from jspec.rules import Rejection

PAGE, PASS_TOKENS, POISON = 4, 4, 999
SAMPLED_DRAFTS = 8  # the one key with another rule
KEYS = [*(BatchKey(owner=n) for n in range(SAMPLED_DRAFTS)), BatchKey(Rejection())]


def next_token(text, version):
    return zlib.crc32(np.asarray(text, np.int32).tobytes(), version) % 100


def models(version=0, lineage=None):
    target = SimpleNamespace(max_length=None)
    return Models(target, version=version, stamp=object(), lineage=lineage or object())


class FakeRunner:
    """Its KV cache holds the tokens themselves, and it reads a text only through its page table."""

    def __init__(self, worker):
        self.worker, self.pool, self.version = worker, worker.pool, worker.weight_version
        self.texts, self.tables = self.pool.texts, self.pool.tables

    def launch(self, plan, drain):
        slots = self.pool.slots
        for request, _, copies, _ in plan.joins:
            self.texts[request.row] = request.token_ids.tolist()
            for source, target in copies:
                slots[target] = slots[source]
        self.tables |= {one.row: list(one.page_table[0]) for one in plan.repaged}
        for request, start, end in plan.chunks:
            self._write(request.row, start, end)
        outputs = [self._decode(request) for request in plan.decoding]
        self.worker.log.append((plan.decoding, plan.chunks))
        return SimpleNamespace(plan=plan, outputs=outputs, must_be_awaited=False)

    def _write(self, row, start, end):
        for place in range(start, end):
            self.pool.slots[self.tables[row][place // PAGE], place % PAGE] = self.texts[row][place]

    def _decode(self, request):
        text = self.texts[request.row]
        self._write(request.row, len(text) - 1, len(text))
        cached = self.pool.slots[self.tables[request.row]].ravel()[: len(text)]
        text.append(next_token(cached, self.version))
        reason = "length" if len(text) == request.most_tokens else None
        return StepOutput(request, StepRecord(text[-1:], weight_version=self.version), reason)

    def outputs(self, step):
        if any(one.prompt[0] == POISON and one.emitted == 1 for one in step.plan.decoding):
            raise RuntimeError("poisoned")
        return step.outputs

    def retain(self, keys):
        pass


class FakeWorker(Worker):
    def __init__(self, first, batch_size, pages):
        super().__init__(first, Compiler(None), EngineSettings(batch_size, history_bytes=10**6))
        self.pages, self.log = pages, []

    def open(self, running):
        if self.pool is None:
            pages = PageManager(PAGE, [1], self._limit)
            pages.grow([self.pages + 1])
            layout = SimpleNamespace(
                scorer=SimpleNamespace(pass_tokens=PASS_TOKENS),
                rows=self.settings.batch_size,
                length=10**6,
                most_emitted=1,
                overhang=1,
                draft_structure=None,
            )
            slots = np.full((self.pages + 1, PAGE), -1)
            self.pool = SimpleNamespace(
                pages=pages, layout=layout, slots=slots, texts={}, tables={}
            )
            self.pool.save_state = lambda row: []
        return FakeRunner(self)

    def usage(self):
        return PoolUsage(self.pages, self.pool.pages.held_bytes if self.pool else 0)

    def shrink(self, running):
        return False

    def suits(self, running):
        return True

    def in_order(self, requests):
        return self.history.longest_first(requests)

    def rest(self):
        pass


class FakeEngine(Engine):
    def __init__(self, batch_size=2, pages=999):
        self.models = models()
        super().__init__(FakeWorker(self.models, batch_size, pages))

    def call(self, *budgets, prompt=(1,), key=0, listener=None):
        """Adds a request for each budget."""
        shared = {"prompt": np.array(prompt, np.int32), "key": KEYS[key], "call": object()}
        requests = [EngineRequest(**shared, budget=budget, listener=listener) for budget in budgets]
        self.add(requests, self.models)
        return requests

    def update(self, keeps_kv_cache=False):
        self.models = models(self.models.version + 1, keeps_kv_cache and self.models.lineage)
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
    start, text = len(request.prompt), request.token_ids
    expected = [next_token(text[: start + n], own) for n, own in enumerate(versions(request))]
    return text[start:].tolist() == expected

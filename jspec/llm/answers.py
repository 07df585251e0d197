"""The target answers prompts, and its hidden states are kept as it goes."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _device, _disk_cache
from jspec._internal._pytree import Pytree, static
from jspec.engine.compile import Compiler
from jspec.engine.engine import Engine
from jspec.engine.layout import EngineSettings
from jspec.engine.models import Models
from jspec.engine.request import BatchKey, EngineRequest
from jspec.engine.worker import Worker
from jspec.heads.targets import as_tapped, embedding_of
from jspec.heads.training.examples import Example, Examples
from jspec.llm.call import Call
from jspec.models.observed import Kept, observed
from jspec.models.protocol import Model, TappedModel
from jspec.models.weights.packing import for_drafts, is_packed, pack


class _Recorder(Pytree):
    """An `Observer` whose notes are the hidden states themselves."""

    taps: tuple[int, ...] = static()

    paged_rounds = 1

    def init_notes(self, target: Model, batch: int, capacity: int) -> Array:
        size = len(self.taps) * embedding_of(as_tapped(target)).shape[1]
        return jnp.zeros((batch, capacity, size), jnp.float32)

    def observe(self, target: Model, notes: Array, kept: Kept) -> Array:
        return kept.write(notes, kept.taps.reshape(*kept.tokens.shape, -1))


def _quick_copy(target: TappedModel) -> Model:
    """On the CPU kernels, in 8 bits: twice the answers teach a head more than exact ones would."""
    packed = pack(target)
    return for_drafts(packed, bits=8) if is_packed(packed) else packed


class AnswerWriter:
    """Writes a head's training examples, on an engine of its own that it steps itself."""

    def __init__(
        self, target: TappedModel, taps: tuple[int, ...], rows: int, eos_ids: Sequence[int]
    ) -> None:
        self._eos_ids = tuple(eos_ids)
        self._taps, self._keeps_states = taps, _device.plan().keeps_states
        self._models = Models(
            observed(_quick_copy(target), _Recorder(taps) if self._keeps_states else None)
        )
        compiler = Compiler(_disk_cache.folder_for(True))
        self._engine = Engine(Worker(self._models, compiler, EngineSettings(rows)))

    def write(
        self,
        call: Call,
        prompts: Sequence[np.ndarray],
        examples: Examples,
        goes_on: Callable[[int], bool],
    ) -> None:
        """Appends the answers to `examples`.

        `goes_on` is told of new tokens as they come. Once it says no, all end where they are.
        """
        key, news = BatchKey(), list[EngineRequest]()
        requests = [call.requests(n, ids, key, self._eos_ids)[0] for n, ids in enumerate(prompts)]
        for request in requests:
            request.listener = news.append
            request.keeps_notes = self._keeps_states and examples.has_room
        self._engine.add(requests, self._models)
        while self._engine.has_work:
            self._engine.step()
            tokens = sum(self._collect(request, examples) for request in dict.fromkeys(news))
            news.clear()
            if not goes_on(tokens):
                self._engine.cancel(requests)

    def _collect(self, request: EngineRequest, examples: Examples) -> int:
        """Returns how many tokens are new."""
        if request.error:
            raise request.error
        if request.is_done and request.emitted:
            states, request.notes = request.notes, None
            if states is not None:
                states = states.reshape(len(states), len(self._taps), -1)
            has_room = examples.has_room
            examples.append(
                Example(request.token_ids, len(request.prompt), states if has_room else None)
            )
        tokens = sum(len(step.tokens) for step in request.unread)
        request.unread.clear()
        return tokens

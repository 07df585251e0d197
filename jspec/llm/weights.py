"""The target and the drafter as an `LLM`'s user holds them, and when they have changed."""

import dataclasses
import weakref

import jax

from jspec._internal._types import Params, PyTree
from jspec.drafters import DraftHead
from jspec.drafters.combined import members
from jspec.engine.drafts.speculation import Speculation
from jspec.engine.models import Models
from jspec.llm.adapters import NamedAdapters
from jspec.llm.drafter_choice import with_head
from jspec.llm.engine_forms import (
    EngineForms,
    QuantizeDraft,
    check_quantizable,
    drafter_of,
    drafts_itself,
)
from jspec.llm.snapshot import Snapshot
from jspec.models.protocol import Model
from jspec.models.weights import packing
from jspec.models.weights.finite import nonfinite_weights
from jspec.models.weights.quantizing import require_quantizable
from jspec.models.weights.replacing import placed_like, with_params


class Weights:
    """Models are held packed until the user asks for them, and from then on as plain arrays too.

    The user may change those in place, so each call begins with `current`.
    """

    def __init__(
        self, target: Model, speculation: Speculation | None, packs: bool, quantize: QuantizeDraft
    ) -> None:
        self._quantize, self._is_shown = quantize, False
        self._version, self._stamp = 0, Snapshot(None)
        # Each is replaced by `set_params`, the lineage only if the KV cache is to be dropped.
        self._update, self._stamped_update, self._lineage = object(), object(), object()
        self._latest: tuple[Snapshot, weakref.ref[Models]] | None = None
        self.adapters = NamedAdapters()
        self._target = packing.pack(target) if packs else target
        self._forms = forms = EngineForms(self._target, speculation, packs, quantize)
        self._speculation = speculation and forms.with_packed_models(speculation)
        if drafts_itself(speculation):
            require_quantizable(target, "draft for itself")
        if quantize:
            check_quantizable(self._speculation)
        # A user's model may keep a mask of infinities. This also compiles the check, if need be.
        self._never_finite = nonfinite_weights(_replaceable(self._target, self._speculation))

    @property
    def target(self) -> Model:
        self._target, self._is_shown = packing.unpack(self._target), True
        return self._target

    @property
    def speculation(self) -> Speculation | None:
        if (held := self._speculation) is not None:
            drafter = packing.unpack(held.drafter)
            if drafter is not held.drafter:
                self._speculation = dataclasses.replace(held, drafter=drafter)
        held = self._speculation
        if held is not None and drafts_itself(held):
            with_copy = self.current().speculation or held
            return dataclasses.replace(held, drafter=packing.unpack(with_copy.drafter))
        return held

    def set_params(
        self, params: Params, head: Params, version: int | None, keeps_kv_cache: bool
    ) -> None:
        """If it raises, nothing has changed."""
        target = placed_like(with_params(self._target, params), self._target)
        speculation = self._speculation if head is None else with_head(self._speculation, head)
        given = _replaceable(target, None if head is None else speculation)
        if broken := nonfinite_weights(given) - self._never_finite:
            raise ValueError(f"the new weight {min(broken)} holds NaN or infinity")
        self._target = target if self._is_shown else self._forms.packed(target)
        self._speculation = speculation
        self._version = self._version + 1 if version is None else version
        self._update, self._lineage = object(), self._lineage if keeps_kv_cache else object()

    def current(self) -> Models:
        """Only a weak reference stays here, so that an update in place frees the old weights."""
        held = (
            self._target,
            drafter_of(self._speculation),
            self._update,
            self.adapters,
            packing.has_kernels(),
        )
        if self._latest and self._latest[0].is_of(held) and (models := self._latest[1]()):
            return models
        models = self._for_engine()
        self._latest = Snapshot(held), weakref.ref(models)
        return models

    def _for_engine(self) -> Models:
        target = self._forms.target(self._target)
        exact, rounded = self._forms.drafters(target, self._speculation)
        # The drafter as it is held, since its forms have arrays that are made anew each time.
        weights = target, drafter_of(self._speculation), self._update
        if not self._stamp.is_of(weights):
            if self._stamped_update is self._update:  # the user has changed them in place
                self._lineage = object()
            self._stamp, self._stamped_update = Snapshot(weights), self._update
        speculation = rounded if self._quantize and rounded else exact
        target, drafter, quantized = jax.tree.map(
            lambda leaf: leaf, (target, drafter_of(speculation), drafter_of(rounded))
        )
        speculation = speculation and dataclasses.replace(speculation, drafter=drafter)
        marks = self._version, self._stamp, self._lineage
        return Models(target, speculation, quantized, *marks, self.adapters.by_identity)


def _replaceable(target: Model, speculation: Speculation | None) -> dict[str, PyTree]:
    """What `set_params` can replace, by the names of its arguments."""
    heads = [one.head for one in members(drafter_of(speculation)) if isinstance(one, DraftHead)]
    return {"params": target, "head": heads[0] if heads else None}

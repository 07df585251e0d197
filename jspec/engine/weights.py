"""The target and the drafter as an `LLM`'s user holds them, and as its engine runs them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from jspec import _memory, _mesh
from jspec.drafters import Drafter, DraftHead, DraftModel
from jspec.drafters.combined import map_members, members
from jspec.engine.engine import Engine, Snapshot
from jspec.engine.speculation import Speculation, model_pass_cost, with_head
from jspec.models import packing
from jspec.models.protocol import Model
from jspec.models.weights import with_params

QuantizeDraft: TypeAlias = bool | Literal["int4", "int8"] | None

_BITS = {True: 8, "int4": 4, "int8": 8}
_WORTH_QUANTIZING = 2**24  # bytes; a smaller draft stays in the CPU's caches as it is


def check_quantize_draft(value: object) -> None:
    if not (isinstance(value, bool | None) or value in ("int4", "int8")):
        raise ValueError(f'quantize_draft must be True, False, "int4" or "int8", got {value!r}')


class Weights:
    """Models are held packed until the user asks for them, and from then on as plain arrays too.

    The user may change those in place, so each call begins with `hand_to`.
    """

    def __init__(
        self, target: Model, speculation: Speculation | None, packs: bool, quantize: QuantizeDraft
    ) -> None:
        self._packs, self._quantize, self._is_shown = packs, quantize, False
        self._made: dict[Any, tuple[Snapshot, Any]] = {}
        self._target = self._packed(target)
        self._speculation = speculation and _with_members(speculation, self._with_packed_model)
        if quantize:
            self._check_quantizable()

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
        return self._speculation

    def set_params(self, params: Any, head: Any) -> None:
        target = _mesh.automatic(with_params(self._target, params))
        if head is not None:
            self._speculation = with_head(self._speculation, head)
        self._target = target if self._is_shown else self._packed(target)

    def hand_to(self, engine: Engine) -> None:
        engine.target = target = self._reusing("target", self._packed, self._target)
        engine.speculation, engine.quantized = self._speculation, None
        if self._speculation is None or not (self._packs and packing.has_kernels()):
            return
        exact = _with_members(self._speculation, functools.partial(self._exact, target))
        engine.speculation = exact
        if self._quantize or (self._quantize is None and engine.remembers):
            rounded = _with_members(exact, functools.partial(self._rounded, target, exact))
            engine.quantized = rounded.drafter
            engine.speculation = rounded if self._quantize else exact

    def _packed(self, model: Any) -> Any:
        return packing.pack(model) if self._packs else model

    def _with_packed_model(self, place: int, drafter: Drafter) -> Drafter:
        if type(drafter) is not DraftModel:
            return drafter
        return drafter.replace(model=self._reusing(place, self._packed, drafter.model))

    def _exact(self, target: Model, place: int, drafter: Drafter) -> Drafter:
        if type(drafter) is not DraftHead or not packing.is_packed(target):
            return self._with_packed_model(place, drafter)
        return drafter.replace(head=self._reusing(place, _packed_head, drafter.head, target))

    def _rounded(self, target: Model, exact: Speculation, place: int, drafter: Drafter) -> Drafter:
        if not (type(drafter) is DraftModel and packing.is_packed(drafter.model)):
            return drafter
        if not self._quantize and _memory.size_of(drafter.model) < _WORTH_QUANTIZING:
            return drafter
        quantize = functools.partial(packing.quantize, bits=_BITS[self._quantize or True])
        model = self._reusing((place, "rounded"), quantize, drafter.model)
        if exact.automatic:
            drafter = drafter.replace(pass_cost=model_pass_cost(model, target))
        return drafter.replace(model=model)

    def _reusing(self, name: Any, make: Callable[..., Any], *models: Any) -> Any:
        """`make(*models)`, or what that gave last time if their weights are still the same."""
        given = models, packing.has_kernels()
        if name not in self._made or not self._made[name][0].is_of(given):
            self._made[name] = Snapshot(given), make(*models)
        return self._made[name][1]

    def _check_quantizable(self) -> None:
        drafters = members(self._speculation.drafter if self._speculation else None)
        models = [one.model for one in drafters if isinstance(one, DraftModel)]
        if not models:
            raise ValueError("quantize_draft needs a draft model: give draft_model_uri too")
        if not all(map(packing.is_packed, models)):
            warnings.warn(
                "quantize_draft has no effect here: it needs the CPU kernels, and a draft from "
                "jspec.models.load on one device",
                stacklevel=4,
            )


def _with_members(
    speculation: Speculation, change: Callable[[int, Drafter], Drafter]
) -> Speculation:
    return dataclasses.replace(speculation, drafter=map_members(change, speculation.drafter))


def _packed_head(head: Any, target: Model) -> Any:
    return packing.pack(head.with_own_output(target))

"""The forms in which the engine runs a target and its drafter: packed, rounded or copied."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeAlias, TypeGuard

import jax

from jspec._internal import _memory
from jspec._internal._types import PyTree
from jspec.cpu.matrices import Coded, for_drafts
from jspec.drafters import Drafter, DraftHead, DraftModel, SelfDraft, TranslatedDraftModel
from jspec.drafters.combined import map_members, members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.vocabulary import Vocabulary
from jspec.encoded import Adjusted, flatten
from jspec.engine.drafts.speculation import SELF, Speculation
from jspec.llm.drafter_choice import choose_drafter, model_pass_cost
from jspec.llm.snapshot import Snapshot
from jspec.models.protocol import Model, require_alive
from jspec.models.weights import packing
from jspec.models.weights.outputs import with_outputs
from jspec.models.weights.quantizing import quantize
from jspec.quantized import Quantized

QuantizeDraft: TypeAlias = bool | Literal["int4", "int8"] | None

_BITS = {True: 8, "int4": 4, "int8": 8}
_WORTH_QUANTIZING = 2**24  # bytes; a smaller draft stays in the CPU's caches as it is
_WORTH_NARROWING = 2**20  # bytes of a head's output layer
_WORTH_A_COPY = 2 * 10**9  # bytes of a target; a smaller one's short jobs wouldn't repay compiling
_SMALL_OUTPUT = 0.1  # of the blocks' bytes; doubling such an output layer costs a pass little
_ROOM_FOR_A_COPY = 4  # times the target's size, so that its KV cache and a trainer fit too


def check_quantize_draft(value: object) -> None:
    if not (isinstance(value, bool | None) or value in ("int4", "int8")):
        raise ValueError(f'quantize_draft must be True, False, "int4" or "int8", got {value!r}')


def check_quantizable(speculation: Speculation | None) -> None:
    drafters = members(drafter_of(speculation))
    models = [one.model for one in drafters if isinstance(one, DraftModel)]
    if not models:
        raise ValueError("quantize_draft needs a draft model: give draft_model_uri too")
    if not all(map(packing.is_packed, models)):
        warnings.warn(
            "quantize_draft has no effect here: it needs the CPU kernels, and a draft from "
            "jspec.models.load on one device",
            stacklevel=4,
        )


class EngineForms:
    """Makes each form once, and again only after the weights that it is made from have changed.

    Args:
        target: the first one, which is packed if it can be.
        packs: whether models may run on the CPU kernels.
    """

    def __init__(
        self, target: Model, speculation: Speculation | None, packs: bool, quantize: QuantizeDraft
    ) -> None:
        self._packs, self._quantize = packs, quantize
        self._adds_copy = quantize is None and _gains_by_a_copy(target, speculation)
        self._made: dict[Hashable, tuple[Snapshot, PyTree]] = {}

    def packed(self, model: PyTree) -> PyTree:
        return packing.pack(model) if self._packs else model

    def target(self, held: Model) -> Model:
        return self._reusing("target", self.packed, held)

    def with_packed_models(self, speculation: Speculation) -> Speculation:
        return _with_members(speculation, self._with_packed_model)

    def drafters(
        self, target: Model, held: Speculation | None
    ) -> tuple[Speculation | None, Speculation | None]:
        """An exact one, and perhaps a quicker one for where drafts can't change a token."""
        if held is None:
            return None, None
        exact = _with_members(held, functools.partial(self._with_copy, target, held))
        if not (self._packs and packing.has_kernels()):
            return exact, None
        exact, rounded = _with_members(exact, functools.partial(self._exact, target)), None
        if self._quantize is not False:
            rounded = _with_members(exact, functools.partial(self._rounded, target, exact))
        if self._adds_copy and packing.is_packed(target):
            own = dataclasses.replace(exact, drafter=choose_drafter(target, SELF, None))
            rounded = _with_members(own, functools.partial(self._with_copy, target, own))
        if rounded and (drafts_itself(held) or self._adds_copy) and packing.is_packed(target):
            rounded = _with_members(rounded, functools.partial(self._sharpened, target))
        return exact, rounded

    def _with_packed_model(self, place: int, drafter: Drafter) -> Drafter:
        if not (_has_draft_model(drafter) or type(drafter) is SelfDraft):
            return drafter
        return drafter.replace(model=self._reusing(place, self.packed, drafter.model))

    def _with_copy(self, target: Model, exact: Speculation, place: int, drafter: Any) -> Drafter:
        if not _wants_copy(drafter):
            return drafter
        make = functools.partial(_copy_for_drafts, Vocabulary.unpacked(drafter.vocabulary))
        copy = self._reusing(("copy", drafter.vocabulary), make, target)
        if exact.automatic:
            drafter = drafter.replace(pass_cost=model_pass_cost(copy, target))
        return drafter.replace(model=copy)

    def _exact(self, target: Model, place: int, drafter: Drafter) -> Drafter:
        if type(drafter) is not DraftHead or not packing.is_packed(target):
            return self._with_packed_model(place, drafter)
        return drafter.replace(head=self._reusing(place, _packed_head, drafter.head, target))

    def _rounded(self, target: Model, exact: Speculation, place: int, drafter: Drafter) -> Drafter:
        if type(drafter) is DraftHead and packing.is_packed(target):
            head = self._reusing((place, "rounded"), _with_narrow_output, drafter.head)
            return drafter.replace(head=head)
        if not (_has_draft_model(drafter) and packing.is_packed(drafter.model)):
            return drafter
        if not self._quantize and _memory.size_of(drafter.model) < _WORTH_QUANTIZING:
            return drafter
        narrowed = functools.partial(packing.for_drafts, bits=_BITS[self._quantize or True])
        model = self._reusing((place, "rounded"), narrowed, drafter.model)
        if exact.automatic:
            drafter = drafter.replace(pass_cost=model_pass_cost(model, target))
        return drafter.replace(model=model)

    def _sharpened(self, target: Model, place: int, drafter: Drafter) -> Drafter:
        """A third of a 4-bit copy's wrong guesses can come from its output layer alone."""
        if type(drafter) is not SelfDraft or drafter.model is None:
            return drafter
        if _memory.size_of(drafter.model.head) > _SMALL_OUTPUT * _memory.size_of(
            drafter.model.blocks
        ):
            return drafter
        make = functools.partial(_with_int8_output, Vocabulary.unpacked(drafter.vocabulary))
        return drafter.replace(model=self._reusing((place, "sharp"), make, drafter.model, target))

    def _reusing(self, name: Hashable, make: Callable[..., PyTree], *models: PyTree) -> PyTree:
        """`make(*models)`, or what that gave last time if their weights are still the same."""
        given = models, packing.has_kernels()
        if name not in self._made or not self._made[name][0].is_of(given):
            require_alive("the model", models)
            self._made[name] = Snapshot(given), make(*models)
        return self._made[name][1]


def drafter_of(speculation: Speculation | None) -> Drafter | None:
    return speculation.drafter if speculation else None


def drafts_itself(speculation: Speculation | None) -> bool:
    return any(map(_wants_copy, members(drafter_of(speculation))))


def _with_members(
    speculation: Speculation, change: Callable[[int, Drafter], Drafter]
) -> Speculation:
    return dataclasses.replace(speculation, drafter=map_members(change, speculation.drafter))


def _has_draft_model(drafter: Drafter) -> TypeGuard[DraftModel]:
    """A user's subclass may read the weights in any way."""
    return type(drafter) in (DraftModel, TranslatedDraftModel)


def _wants_copy(drafter: Drafter) -> bool:
    return isinstance(drafter, SelfDraft) and drafter.model is None


def _gains_by_a_copy(target: Model, speculation: Speculation | None) -> bool:
    """Whether a target with no draft should draft for itself. Only a CPU has been measured."""
    if not (
        speculation and speculation.automatic and speculation.tune and packing.is_packed(target)
    ):
        return False
    if any(isinstance(one, NetworkDrafter) for one in members(speculation.drafter)):
        return False
    is_quantized = any(
        isinstance(leaf, Coded | Quantized | Adjusted) for leaf in flatten(target)[0]
    )
    size = _memory.size_of(target)
    return not is_quantized and _WORTH_A_COPY <= size <= _memory.device_bytes() / _ROOM_FOR_A_COPY


def _copy_for_drafts(vocabulary: Vocabulary, target: Model) -> Model:
    target = with_outputs(target, vocabulary.ids)
    if packing.is_packed(target):
        return packing.for_drafts(target, bits=4)
    return quantize(target, "int4", output_layer=True)


def _with_narrow_output(head: Any) -> Any:
    """Most of what its pass reads. The rest makes notes, which other rules need exact."""
    if head.output is None or _memory.size_of(head.output) < _WORTH_NARROWING:
        return head
    narrow = jax.tree.map(lambda leaf: leaf, head)
    narrow.output.set_value(for_drafts(head.output[...], bits=8))
    return narrow


def _with_int8_output(vocabulary: Vocabulary, copy: Any, target: Any) -> Model:
    sharper = jax.tree.map(lambda leaf: leaf, copy)
    sharper.head.set_value(for_drafts(with_outputs(target, vocabulary.ids).tables[1], bits=8))
    return sharper


def _packed_head(head: Any, target: Model) -> Any:
    return packing.pack(head.with_own_output(target))

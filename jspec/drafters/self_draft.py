"""Drafts with a narrow copy of the target, over the target's own KV cache."""

from typing import TYPE_CHECKING

from jspec._internal._checks import Numbers
from jspec._internal._pytree import static
from jspec.drafters.copy_network import CopyNetwork
from jspec.drafters.draft import Draft
from jspec.drafters.growth import Traits
from jspec.drafters.network_drafter import NetworkDrafter, NetworkState
from jspec.drafters.protocol import Outcome, Request
from jspec.drafters.vocabulary import Vocabulary, packed_ids
from jspec.models.protocol import Model
from jspec.models.weights.outputs import with_outputs
from jspec.models.weights.quantizing import require_quantizable
from jspec.schedules import Schedule

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder


class SelfDraft(NetworkDrafter):
    """Guesses with a quantised copy of the target, so it needs no second model and no training.

    The copy reads the target's KV cache. It has no prefill and no cache of its own, and pausing it
    costs nothing. The other attributes are those of `DraftModel`.

    Attributes:
        model: from `jspec.models.quantize(target, "int4", output_layer=True)`. With None, an `LLM`
            makes it, and again after each `set_params`. A recurrent one drafts a chain.
    """

    model: "Decoder | None"
    vocabulary: bytes = static()

    reads_cache = True

    def __init__(
        self,
        model: Model | None = None,
        k: int = 4,
        *,
        width: int = 1,
        nodes: int | None = None,
        sampled: bool = False,
        pass_cost: Numbers | None = None,
        schedule: Schedule | None = None,
        vocabulary: Numbers | None = None,
    ) -> None:
        self._set(vocabulary=packed_ids(vocabulary))
        if model is not None:
            require_quantizable(model, "draft for itself")
            model = with_outputs(model, Vocabulary.unpacked(self.vocabulary).ids)
        self._configure(k, width, nodes, sampled, pass_cost, schedule, usual_cost=0.45, model=model)

    def init(self, request: Request) -> NetworkState:
        return self._first_state(None, None, len(request.active))

    def propose(
        self, state: NetworkState, request: Request, draft: Draft
    ) -> tuple[NetworkState, Draft]:
        model = self._copy_of(request.target)
        width = self.width if request.branching and model.config.delta is None else 1
        network = CopyNetwork(model, request, width, Traits(Vocabulary.unpacked(self.vocabulary)))
        started = state.replace(progress=network.recurrent_states())
        grown, draft = self._grow(network, started, network.blank(self._places), request, draft)
        # The target computes the accepted nodes' keys and values anew, and exactly.
        return state.replace(scored=grown.scored.replace(states=None)), draft

    def update(self, state: NetworkState, outcome: Outcome) -> NetworkState:
        return self._learn(state, outcome)[0]

    def _copy_of(self, target: Model | None) -> "Decoder":
        if self.model is None:
            raise ValueError(
                'outside an LLM, SelfDraft needs its copy: jspec.models.quantize(target, "int4")'
            )
        require_quantizable(target, "draft for itself")
        sizes = "layers", "kv_heads", "head_size", "delta"
        if any(getattr(self.model.config, x) != getattr(target.config, x) for x in sizes):  # type: ignore[union-attr]
            raise ValueError("SelfDraft's model must be a copy of the target: else use DraftModel")
        return self.model

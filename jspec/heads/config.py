"""The settings of a head, whatever file they came from."""

import dataclasses

from jspec.models.config import Config


@dataclasses.dataclass(frozen=True)
class EagleOptions:
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # norms the joined taps
    fc_norm: bool = False  # norms each tap
    norm_output: bool = False  # hands the normed state to a node's children


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectorOptions(EagleOptions):
    block_size: int  # its drafts
    selector_rank: int
    selector_top_k: int  # candidates at each depth


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    size: int  # slots, the root's among them
    mask_token: int
    shifted: bool  # whether the root's slot predicts too
    causal: tuple[bool, ...]  # inside the block, for each layer
    output_multiplier: float = 1.0
    # DSpark
    markov_rank: int = 0
    markov_type: str = "vanilla"
    confidence_inputs: int = 0
    # DFlash 2
    conv_size: int = 0
    conv_group: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0


@dataclasses.dataclass(frozen=True)
class AssistantOptions:
    clusters: int = 0  # of tokens; with none, every token is scored
    chosen_clusters: int = 0
    ordering: bytes = dataclasses.field(default=b"", repr=False)  # int32 ids, cluster by cluster


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    layer: Config  # its `vocab_size` is the target's
    options: EagleOptions | BlockOptions | AssistantOptions | None  # an MTP layer has none
    taps: tuple[int, ...]
    target_size: int  # of a hidden state
    # int32 ids, or none for all. Bytes are hashed only once, and no optimiser will touch them.
    vocabulary: bytes = dataclasses.field(default=b"", repr=False)
    own_embedding: bool = False
    own_output: bool = False
    layer_json: str = dataclasses.field(default="", repr=False)  # `layer`'s settings, for saving
    target_layers: int | None = None
    target_name: str | None = None

"""The settings that tell one decoder architecture from another."""

import dataclasses

from jspec.processors import Bans


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embeddings."""

    frequencies: tuple[float, ...]  # they may cover only the first part of a head
    amplitude: float = 1.0
    query_growth: float = 0.0  # with the logarithm of how many trained lengths precede a token
    trained_length: int = 0


@dataclasses.dataclass(frozen=True)
class Layer:
    rope: Rope | None = None  # None with learned positions, or with none
    window: int | None = None  # how many positions a token sees, its own included
    recurrent: bool = False  # the delta rule in place of attention
    routed: bool = False  # whether it has experts
    keys_from: int | None = None  # the earlier layer whose keys and values it borrows
    keys_are_values: bool = False  # whether one matrix makes both
    # Its own sizes, if those differ from layer to layer.
    head_size: int | None = None
    kv_heads: int | None = None
    mlp_size: int | None = None

    @property
    def kv_matrices(self) -> int:
        return 0 if self.keys_from is not None else 1 if self.keys_are_values else 2


@dataclasses.dataclass(frozen=True)
class Routing:
    """A mixture of experts."""

    experts: int
    chosen: int  # for each token
    expert_size: int
    normalized: bool = True  # whether the chosen ones' shares sum to 1
    shared_size: int = 0  # of an expert that every token passes through
    beside_mlp: bool = False  # else in its place

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.experts:
            raise ValueError(f"a token can't have {self.chosen} of {self.experts} experts")


@dataclasses.dataclass(frozen=True)
class DeltaRuleConfig:
    """The sizes of the recurrent layers."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads can't serve {self.value_heads} of values")

    @property
    def qkv_shares(self) -> tuple[int, ...]:
        """The rows of a key head's query, key and values."""
        return self.key_size, self.key_size, self.value_heads // self.key_heads * self.value_size

    @property
    def gate_shares(self) -> tuple[int, ...]:
        """The rows of a value head's output gate, rate and decay."""
        return self.value_size, 1, 1


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are Llama's."""

    vocab_size: int
    max_length: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    activation: str
    norm_epsilon: float
    attention_scale: float
    tied_head: bool
    eos_ids: tuple[int, ...] = ()
    bans: Bans | None = None
    gated_mlp: bool = True
    layer_norm: bool = False  # else RMS norm
    norm_offset: float = 0.0  # added to each norm's scale
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # else each head is normalised alone
    value_norm: bool = False  # with no scale
    input_norms: bool = True  # on what attention and the MLP read
    output_norms: bool = False  # on what they return
    attention_gate: bool = False  # on each head's output, projected along with its query
    block_scales: bool = False  # a learned factor on all that leaves a block
    layer_input_size: int = 0  # of the embedding that a token has for each block
    routing: Routing | None = None
    delta: DeltaRuleConfig | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what attention and the MLP add to the stream
    logit_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    compute_dtype: str | None = None  # of activations and the cache; None follows the weights
    # What it was loaded from, and for saving, config.json and generation_config.json.
    name: str | None = dataclasses.field(default=None, compare=False)
    has_adapter: bool = dataclasses.field(default=False, compare=False)
    is_nested: bool = dataclasses.field(default=False, compare=False)  # see `NESTED`
    stored_settings: str = dataclasses.field(default="", compare=False, repr=False)
    stored_generation: str = dataclasses.field(default="", compare=False, repr=False)
    # What those two files say, however they spell it. `jit` takes equal configs for each other.
    stored_digest: str = dataclasses.field(default="", repr=False)

    @property
    def routed_layers(self) -> tuple[int, ...]:
        """The indices of those that have experts."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.routed)

    @property
    def routes_shape(self) -> tuple[int, int] | None:
        """Of one token's experts: the routed layers, and K. None for a dense model."""
        layers = len(self.routed_layers)
        return (layers, self.routing.chosen) if layers and self.routing else None

    def sized_for(self, layer: Layer) -> "Config":
        return dataclasses.replace(
            self,
            head_size=layer.head_size or self.head_size,
            kv_heads=layer.kv_heads or self.kv_heads,
            mlp_size=layer.mlp_size or self.mlp_size,
        )

    def qkv_shares(self, layer: Layer) -> tuple[int, ...]:
        """A key head's queries (with their gates), key and value, counted in head sizes."""
        queries = self.heads // self.kv_heads * (1 + self.attention_gate)
        return queries, *[1] * layer.kv_matrices

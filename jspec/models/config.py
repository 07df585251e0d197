"""The settings that tell one decoder architecture from another."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embeddings."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class Layer:
    rope: Rope | None = None  # None with learned positions
    window: int | None = None  # how many positions a token sees, its own included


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
    gated_mlp: bool = True
    layer_norm: bool = False  # else RMS norm
    norm_offset: float = 0.0  # added to each norm's scale
    qk_norm: bool = False
    output_norms: bool = False  # also normalise what attention and the MLP return
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    compute_dtype: str | None = None  # of activations and the cache; None follows the weights
    # Of its checkpoint: the name, and for saving, config.json and generation_config.json.
    name: str | None = dataclasses.field(default=None, compare=False)
    stored_settings: str = dataclasses.field(default="", compare=False, repr=False)
    stored_generation: str = dataclasses.field(default="", compare=False, repr=False)

"""GPT-2."""

from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Config, Layer

_TENSORS = {
    "embedding": ("wte",),
    "positions": ("wpe",),
    "attention_norm": ("h.{}.ln_1",),
    "attention.qkv": ("h.{}.attn.c_attn",),
    "attention.out": ("h.{}.attn.c_proj",),
    "mlp_norm": ("h.{}.ln_2",),
    "mlp.up": ("h.{}.mlp.c_fc",),
    "mlp.down": ("h.{}.mlp.c_proj",),
    "norm": ("ln_f",),
    "head": ("lm_head",),
}


def _configure(hf: HfConfig) -> Config:
    if hf.scale_attn_by_inverse_layer_idx:
        raise CheckpointError("scale_attn_by_inverse_layer_idx is not supported")
    head_size = hf.n_embd // hf.n_head
    return Config(
        vocab_size=hf.vocab_size,
        max_length=hf.n_positions,
        hidden_size=hf.n_embd,
        mlp_size=hf.n_inner or 4 * hf.n_embd,
        heads=hf.n_head,
        kv_heads=hf.n_head,
        head_size=head_size,
        layers=(Layer(),) * hf.n_layer,
        activation=hf.activation_function,
        norm_epsilon=hf.layer_norm_epsilon,
        attention_scale=head_size**-0.5 if hf.scale_attn_weights else 1.0,
        tied_head=hf.tie_word_embeddings,
        gated_mlp=False,
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


GPT2 = Architecture("GPT2LMHeadModel", _configure, _TENSORS, prefix="transformer.", transposed=True)

"""New heads, sized for their target."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jax import Array

from jspec import noise
from jspec._internal import _checks, _device
from jspec._internal._checks import Numbers
from jspec._internal._types import Json
from jspec.heads import formats
from jspec.heads.config import BlockOptions, EagleOptions, HeadConfig, SelectorOptions
from jspec.heads.first_weights import first_weights
from jspec.heads.head import Head
from jspec.heads.settings import StoredSettings
from jspec.heads.targets import as_tapped, mesh_under, usual_taps
from jspec.models.config import Config
from jspec.models.protocol import Model, TappedModel

KINDS = ("eagle3", "dspark", "selector")
_COVERAGE = 0.98  # of a text, by the tokens that a head scores; `Ngram` copies most of the rest
_MOST_TOKENS, _TOKEN_MULTIPLE = 32_768, 128
_ROPE_BASE = 1e6
_CANDIDATES = 16  # of a selector, at each depth


def create(
    key: Array,
    target: Model,
    kind: str = "eagle3",
    *,
    vocabulary: Numbers | None = None,
    layers: int = 1,
    block_size: int | None = None,
    taps: Sequence[int] | None = None,
    own_output: bool = True,
) -> Head:
    """An untrained head with float32 weights, sharded as `target` is.

    Args:
        key: for its first weights.
        target: a model from `jspec.models.load`, or your own if it offers taps.
        kind: "eagle3", or one of the block heads, "dspark" and "selector".
        vocabulary: the token ids that it scores, as from `common_tokens`. It then has a small
            output layer of its own, and is much faster. By default it uses the target's.
        layers: of the head.
        block_size: the drafts of a block head; by default 4 on a CPU and 7 elsewhere.
        taps: the hidden states that it reads, as in `Inputs.taps`; by default an early, a middle
            and a late one.
        own_output: with False, it borrows the target's rows for its `vocabulary` and never trains
            them. It then learns sooner.
    """
    target = as_tapped(target)
    if kind not in KINDS:
        raise ValueError(f'kind must be "eagle3", "dspark" or "selector", got {kind!r}')
    if kind == "eagle3" and block_size is not None:
        raise ValueError('block_size is for the kinds "dspark" and "selector"')
    layers, size = _checks.count("layers", layers), target.embedding_matrix.shape[1]
    layer, layer_json = formats.read_layer(
        StoredSettings(_layer_settings(target, kind)), layers, qk_norm=True
    )
    chosen = usual_taps(target.layer_count) if taps is None else taps
    if not (chosen := sorted({_checks.count("a tap", n, 0, target.layer_count) for n in chosen})):
        raise ValueError("taps must not be empty")
    ids = _checked_vocabulary(vocabulary, target.vocab_size)
    config = HeadConfig(
        layer=layer,
        options=_options(kind, layer, block_size),
        taps=tuple(chosen),
        target_size=size,
        vocabulary=ids,
        own_embedding=False,
        own_output=bool(ids and own_output),
        layer_json=layer_json,
        target_layers=target.layer_count,
        target_name=getattr(getattr(target, "config", None), "name", None),
    )
    matrices = target.embedding_matrix, target.output_matrix
    head = first_weights(noise.typed_key(key), *matrices, config=config)
    mesh = mesh_under(target)
    return head if mesh is None else formats.layout_of(head).sharded(head, mesh)


def common_tokens(texts: Iterable[Numbers], target: Model, size: int | None = None) -> np.ndarray:
    """A vocabulary for `create`: the commonest token ids in `texts`, ascending.

    Args:
        texts: lists of token ids, best the target's own answers.
        target: the model.
        size: how many. By default enough for 98% of the texts, and at most 32,768.
    """
    counts = np.zeros(target.vocab_size, np.int64)
    for text in texts:
        np.add.at(counts, token_ids("texts", text, target.vocab_size), 1)
    ranked = np.argsort(-counts, kind="stable")
    if size is None:
        # Good-Turing: the tokens that were seen once estimate the mass of unseen ones.
        covered = np.where(counts > 1, counts, 0)[ranked].cumsum()
        needed = np.searchsorted(covered, min(_COVERAGE * counts.sum(), covered[-1])) + 1
        size = min(-(-int(needed) // _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE, _MOST_TOKENS)
    return np.sort(ranked[: _checks.count("size", size)]).astype(np.int32)


def token_ids(name: str, given: Numbers, vocab_size: int) -> np.ndarray:
    ids = np.asarray(_checks.integers(name, given))
    if ids.ndim != 1:
        raise ValueError(f"{name} must hold flat lists of token ids, got shape {ids.shape}")
    known = f"token ids from 0 to {vocab_size - 1}"
    _checks.require(name, ids, lambda ids: (ids >= 0) & (ids < vocab_size), known)
    return ids


def _checked_vocabulary(vocabulary: Numbers | None, vocab_size: int) -> bytes:
    if vocabulary is None:
        return b""
    ids = np.unique(token_ids("vocabulary", vocabulary, vocab_size))
    if not len(ids):
        raise ValueError("vocabulary must not be empty")
    return b"" if len(ids) == vocab_size else ids.tobytes()


def _layer_settings(target: TappedModel, kind: str) -> dict[str, Json]:
    """The target's own heads if they are known, so that both split over a mesh alike."""
    size, config = target.embedding_matrix.shape[1], getattr(target, "config", None)
    if isinstance(config, Config):
        heads, kv_heads, head_size = config.heads, config.kv_heads, config.head_size
    else:
        head_size = max(math.gcd(size, 64), 2)
        heads = kv_heads = -(-size // head_size)
    return {
        "vocab_size": target.vocab_size,
        "hidden_size": size,
        "intermediate_size": _device.plan().head_mlp_widths * size,
        "num_attention_heads": heads,
        # Entries copy tokens through their values, which must be wide enough for an embedding.
        "num_key_value_heads": kv_heads if kind == "dspark" else heads,
        "head_dim": head_size,
        "max_position_embeddings": target.max_length,
        "rope_theta": _ROPE_BASE,
    }


def _options(kind: str, layer: Config, block_size: int | None) -> EagleOptions | BlockOptions:
    # Normed states train sooner, and hold up deeper in a tree.
    norms = {"norm_before_residual": True, "fc_norm": True, "norm_output": True}
    if kind == "eagle3":
        return EagleOptions(**norms)
    size = _device.plan().head_depth + 2 if block_size is None else block_size
    if kind == "selector":
        return SelectorOptions(
            **norms,
            block_size=_checks.count("block_size", size, 2, 32),
            selector_rank=min(max(layer.hidden_size // 4, 8), 256),
            selector_top_k=_CANDIDATES,
        )
    rank = min(max(layer.hidden_size // 8, 8), 256)
    return BlockOptions(
        size=_checks.count("block_size", size, 1, 32),
        mask_token=layer.vocab_size - 1,  # only its embedding matters, and the last ones are rare
        shifted=True,
        causal=(False,) * len(layer.layers),
        markov_rank=rank,
        confidence_inputs=layer.hidden_size + rank,
    )

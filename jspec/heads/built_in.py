"""Reads the drafters that come with a family: Qwen3.5's MTP layer and Gemma 4's assistant."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jspec._internal._types import Json
from jspec.heads.assistant import AssistantHead, as_gemma4
from jspec.heads.config import AssistantOptions, HeadConfig
from jspec.heads.head import Head
from jspec.heads.mtp import MtpHead
from jspec.heads.settings import StoredSettings
from jspec.models.checkpoints import companions, configs
from jspec.models.checkpoints.architectures.base import HEAD
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.layout import TensorLayout, closest
from jspec.models.checkpoints.quantized_tensors import tensors_of
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import MTP, TOKEN_ORDERING, Tensors
from jspec.models.config import Config, Layer
from jspec.models.inputs import FINAL
from jspec.models.protocol import TappedModel

_MTP_NAMES = {
    "fc": ("fc",),
    "embedding_norm": ("pre_fc_norm_embedding",),
    "state_norm": ("pre_fc_norm_hidden",),
}
_ASSISTANT_NAMES = {
    "into": ("pre_projection",),
    "out_of": ("post_projection",),
    "centroids": ("masked_embedding.centroids",),
}


def read_mtp(source: Source, target: TappedModel) -> tuple[TensorLayout[Head], Tensors]:
    architecture, model = configs.read_config(source)
    attending = [layer for layer in model.layers if not layer.recurrent]
    config = HeadConfig(
        layer=dataclasses.replace(model, layers=tuple(attending[-1:])),
        options=None,
        taps=(FINAL,),
        target_size=model.hidden_size,
        target_layers=len(model.layers),
        target_name=source.name,
    )
    blank: Head = jax.eval_shape(lambda: MtpHead(config))
    blank.require_target(target)
    tensors = tensors_of(source, part=MTP)
    layouts = [
        TensorLayout(blank, config.layer, names | _MTP_NAMES) for names in architecture.spellings
    ]
    layout = closest(layouts, tensors)
    layout.check(tensors)
    return layout, tensors


def read_assistant(
    source: Source, stored: Mapping[str, Json], target: TappedModel
) -> tuple[TensorLayout[Head], Tensors]:
    settings, lenders = StoredSettings(stored), as_gemma4(target).config
    # Every layer borrows its keys, but from the target, which the layers' own config can't say.
    text = {"model_type": companions.ASSISTANTS[stored["model_type"]]}
    text |= settings.get("text_config", dict, {}) | {"num_kv_shared_layers": 0}
    architecture, own, _ = configs.configure(source, text)
    sources = [_lender(layer, lenders) for layer in own.layers]
    layers = [
        dataclasses.replace(one, keys_from=n) for one, n in zip(own.layers, sources, strict=True)
    ]
    size, tensors = settings.size("backbone_hidden_size", 1536), Tensors(source, is_head=True)
    config = HeadConfig(
        layer=dataclasses.replace(own, layers=tuple(layers), embedding_scale=size**0.5),
        options=_assistant_options(settings, tensors, own.vocab_size),
        taps=(*sorted(set(sources)), FINAL),
        target_size=size,
        own_output=True,
    )
    blank: Head = jax.eval_shape(lambda: AssistantHead(config))
    blank.require_target(target)
    output = architecture.tensors["head" if HEAD in tensors.shapes else "embedding"]
    layout = TensorLayout(
        blank, config.layer, {**architecture.tensors, **_ASSISTANT_NAMES, "output": output}
    )
    layout.check(tensors, spare={architecture.embedding, TOKEN_ORDERING})
    return layout, tensors


def _lender(layer: Layer, target: Config) -> int:
    """The target's last layer of the same kind that has keys of its own."""
    is_sliding = layer.window is not None
    for index, other in reversed(list(enumerate(target.layers))):
        if other.kv_matrices and (other.window is not None) == is_sliding:
            return index
    raise CheckpointError(
        f"the target has no layer of {'sliding' if is_sliding else 'full'} attention"
    )


def _assistant_options(
    settings: StoredSettings, tensors: Tensors, vocab_size: int
) -> AssistantOptions:
    if not settings.get("use_ordered_embeddings", bool, False):
        return AssistantOptions()
    clusters = settings.size("num_centroids", 2048)
    chosen = settings.size("centroid_intermediate_top_k", 32)
    if vocab_size % clusters or chosen > clusters:
        raise CheckpointError(f"{vocab_size} tokens can't make {chosen} of {clusters} clusters")
    ordering = tensors.read(TOKEN_ORDERING) if TOKEN_ORDERING in tensors.shapes else np.zeros(0)
    if not np.array_equal(np.sort(ordering), np.arange(vocab_size)):
        raise CheckpointError(f"{TOKEN_ORDERING} must list each token once")
    return AssistantOptions(clusters, chosen, ordering.astype(np.int32).tobytes())

"""From the names that an `LLM` is given to its target, its tokenizer and its draft."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jspec import heads, models
from jspec._internal import _mesh, _resharding
from jspec._internal._types import HfTokenizer
from jspec.drafters.draft_head import is_head
from jspec.drafters.translated import Translation
from jspec.encoded import flatten
from jspec.models.attention.kv_copies import is_own_decoder
from jspec.models.checkpoints.companions import holds_draft_head, tokenizer_source
from jspec.models.checkpoints.loading import load_decoder, type_name
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.protocol import Model, require_model
from jspec.models.weights import packing
from jspec.quantized import Kind
from jspec.text import tokenizer as tokenizers


def is_uri(value: object) -> TypeGuard[str | os.PathLike[str] | Source]:
    return isinstance(value, str | os.PathLike | Source)


class LoadedDraft(NamedTuple):
    """What drafts for a target, beside the drafters that need no weights."""

    network: Any = None  # a model or a head
    translation: Translation | None = None  # if it has another tokenizer
    source: Source | None = None  # if it was named


class Loader:
    """Loads a target and then its draft, each given by name or made already.

    Args:
        model: as in `LLM`, like the other arguments.
        packs: whether models may run on the CPU kernels.

    Attributes:
        source: the target's files, unless it is made already.
        adapter: likewise, those of an adapter to merge.
    """

    def __init__(
        self,
        model: Any,
        draft_model_uri: Any,
        *,
        revision: str | None,
        adapter: str | os.PathLike[str] | None,
        dtype: DTypeLike | None,
        compute_dtype: DTypeLike | None,
        mesh: Mesh | None,
        mesh_axes: Mapping[str, str] | None,
        packs: bool,
    ) -> None:
        if adapter is not None and not is_uri(model):
            raise ValueError("an adapter is merged while loading: give the model's name or folder")
        if revision is not None and not is_uri(model):
            raise ValueError("revision applies while loading: give the model's name")
        if is_uri(model) or is_uri(draft_model_uri):
            mesh = _mesh.with_known_axes(mesh, mesh_axes)
        else:
            _require_nothing_to_load(model, mesh, dtype=dtype, compute_dtype=compute_dtype)
            if mesh_axes:
                raise ValueError("mesh_axes applies while loading: give it to jspec.models.load")
        self._model, self._draft = model, draft_model_uri
        self._types, self._mesh, self._packs = (dtype, compute_dtype), mesh, packs
        self.adapter = None if adapter is None else Source(adapter)
        self.source = as_source(model, revision) if is_uri(model) else None

    def target(self, quantize: Kind | None) -> Model:
        return self._load("model", self.source or self._model, self.adapter, quantize)

    def tokenizer(self, given: Any) -> HfTokenizer:
        if given is None and self.source is not None:
            given = tokenizers.load_tokenizer(tokenizer_source(self.source, self.adapter))
        elif is_uri(given):
            given = tokenizers.load_tokenizer(given)
        if not (hasattr(given, "encode") and hasattr(given, "decode")):
            raise ValueError(
                "give the model's tokenizer: a name, or an object with encode and decode"
            )
        return given

    def draft(self, target: Model, tokenizer: HfTokenizer, draft_tokenizer: Any) -> LoadedDraft:
        """The one that `draft_model_uri` gives, if any."""
        source = as_source(self._draft) if is_uri(self._draft) else None
        network = heads.load(source, target) if source and holds_draft_head(source) else self._draft
        if draft_tokenizer is not None and (network is None or is_head(network)):
            raise ValueError(
                "draft_tokenizer is that of a draft model: give one as draft_model_uri"
            )
        if network is None or is_head(network):
            return LoadedDraft(_fitted_head(network, target), source=source)
        network = self._load("draft_model_uri", source or network)
        own = source if draft_tokenizer is None else draft_tokenizer
        own = tokenizers.load_tokenizer(own) if is_uri(own) else own
        is_shared = tokenizers.share_vocabulary(tokenizer, own)
        return LoadedDraft(network, None if is_shared else Translation(tokenizer, own), source)

    def built_in_head(self, target: Model, is_needed: bool) -> LoadedDraft:
        """The checkpoint's own MTP layer, if it has one. Unless it `is_needed`, it may be unfit."""
        if self.source is None:
            return LoadedDraft()
        from jspec.heads.loading import load_own  # which needs Flax

        head = heads.load(self.source, target) if is_needed else load_own(self.source, target)
        return LoadedDraft(_fitted_head(head, target))

    def _load(
        self, name: str, given: Any, adapter: Source | None = None, kind: Kind | None = None
    ) -> Model:
        if isinstance(given, Source):
            packed = self._packs and not self._mesh and packing.has_kernels()
            model = load_decoder(
                given, *self._types, adapter, None, self._mesh, kind, packed=packed
            )
        else:
            model = given if kind is None else models.quantize(given, kind)
        require_model(name, model)
        model = _mesh.automatic(model)
        if _mesh.mesh_of(model) and is_own_decoder(model):
            model = _resharding.only_split_by_model(model)
        return packing.pack(model) if self._packs else model


def _fitted_head(head: Any, target: Model) -> Any:
    if head is None:
        return None
    head.require_target(target)
    return _mesh.automatic(head)


def _require_nothing_to_load(model: object, mesh: Mesh | None, **types: DTypeLike | None) -> None:
    """For a model that is made already, which these settings can't change."""
    leaves = [leaf for leaf in flatten(model)[0] if hasattr(leaf, "dtype")]
    floats = {leaf.dtype.name for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}
    computed = getattr(model, "compute_dtype", None)
    own = {"dtype": floats, "compute_dtype": floats if computed is None else {str(computed)}}
    unused = [
        name for name, x in types.items() if x is not None and {type_name(name, x)} != own[name]
    ]
    if mesh is not None and mesh.size > 1 and _mesh.mesh_of(model) is None:
        unused.append("mesh")
    if unused:
        raise ValueError(
            f"{unused[0]} applies while loading: give the model's name or folder, or give "
            f"{unused[0]} to jspec.models.load"
        )

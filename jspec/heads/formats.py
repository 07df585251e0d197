"""What each family's config.json and tensors mean, and the one config that jspec writes."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from jspec._internal._types import Json, JsonObject
from jspec.heads.config import BlockOptions, EagleOptions, HeadConfig, SelectorOptions
from jspec.heads.head import Head
from jspec.heads.settings import StoredSettings
from jspec.heads.targets import usual_taps
from jspec.models.checkpoints import rope_scaling
from jspec.models.checkpoints.architectures import ARCHITECTURES
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.layout import Names, TensorLayout
from jspec.models.config import Config, Layer
from jspec.models.inputs import FINAL
from jspec.models.layers.basic import ACTIVATIONS

FORMAT_VERSION = 1
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
SPARE = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")

_BLOCK_KINDS = ("dflash", "dspark", "dflash2")
_SELECTOR_KIND = "jspec_selector"  # which no other package opens
_SELECTOR_SIZES = ("block_size", "selector_rank", "selector_top_k")
_OTHER_HEADS = re.compile(r"\w*(eagle4|medusa|domino|peagle|xpress)\w*", re.IGNORECASE)
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MUSE = "muse_glimmer_assistant"
_RENAMED = {
    r"^midlayer\.": "layers.0.",
    r"^logit_head\.": "",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"(base_kernel|_codebook)$": r"\1.weight",
}
_SHARED_NAMES = {
    "fc": "fc",
    "output": "lm_head",
    "later_slots": "later_slots",
    "selector.predecessors": "candidate_selector.predecessor_codebook",
    "selector.successors": "candidate_selector.successor_codebook",
    "selector.projection": "candidate_selector.hidden_projection",
}
_BLOCK_NAMES = {
    "state_norm": "hidden_norm",
    "markov.table": "markov_head.markov_w1",
    "markov.readout": "markov_head.markov_w2",
    "markov.gate": "markov_head.gate_proj",
    "markov.joint": "markov_head.joint_proj",
    "confidence": "confidence_head.proj",
    "attention_conv.kernel": "layers.{}.attention_conv.base_kernel",
    "attention_conv.projection": "layers.{}.attention_conv.kernel_projection",
    "mlp_conv.kernel": "layers.{}.mlp_conv.base_kernel",
    "mlp_conv.projection": "layers.{}.mlp_conv.kernel_projection",
}

Shapes = Mapping[str, tuple[int, ...]]


def layout_of(head: Head) -> TensorLayout[Head]:
    return TensorLayout(head, head.config.layer, tensor_names(head.config))


def tensor_names(config: HeadConfig) -> Names:
    own = dict(_SHARED_NAMES)
    if isinstance(config.options, BlockOptions):
        own |= _BLOCK_NAMES
    else:
        own |= {"state_norm": "layers.0.hidden_norm", "input_norm": "input_norm"}
        own |= {f"tap_norms.{n}": f"fc_norm.{n}" for n in range(len(config.taps))}
    return {**ARCHITECTURES["llama"].tensors, **{part: (name,) for part, name in own.items()}}


def usual_name(stored: str) -> str:
    """A tensor's name in `tensor_names`, from any family's."""
    for pattern, replacement in _RENAMED.items():
        stored = re.sub(pattern, replacement, stored)
    return stored


def saved_name(usual: str) -> str:
    return re.sub(r"(base_kernel|_codebook)\.weight$", r"\1", usual)


def refuse_other_kinds(settings: StoredSettings) -> None:
    """Refuses unsupported heads by their config, before any weights are downloaded."""
    kind = settings.get("speculators_model_type", str, "eagle3")
    if other := _OTHER_HEADS.search(str(settings.stored.get("architectures"))):
        kind = other.group()
    if "medusa_num_heads" in settings:
        kind = "Medusa"
    if kind not in ("eagle3", _SELECTOR_KIND, *_BLOCK_KINDS):
        raise CheckpointError(
            f"{kind} is not supported; EAGLE-3, DFlash, DFlash 2, DSpark and JetSpec are"
        )
    if (version := settings.size("jspec_format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise CheckpointError(f"its format is version {version}, which needs a newer jspec")


def read_config(
    settings: StoredSettings, shapes: Shapes, target_layers: int, target_scale: float
) -> HeadConfig:
    """With every token in its vocabulary. Where configs are known to mislead, tensors decide."""
    count = len({name.split(".")[1] for name in shapes if name.startswith("layers.")})
    is_block = "hidden_norm.weight" in shapes
    if not is_block and "layers.0.hidden_norm.weight" not in shapes:
        raise CheckpointError("it has no tensor hidden_norm, so it is no EAGLE-3 or block head")
    layer, layer_settings = read_layer(
        settings,
        count,
        qk_norm="layers.0.self_attn.q_norm.weight" in shapes,
        qkv_bias="layers.0.self_attn.q_proj.bias" in shapes,
        out_bias="layers.0.self_attn.o_proj.bias" in shapes,
        mlp_bias="layers.0.mlp.up_proj.bias" in shapes,
    )
    stated_layers = settings.get("num_target_layers", int, None)
    options: EagleOptions | BlockOptions
    if is_block:
        options = _block_options(settings, layer, shapes)
        # Outside speculators, a head calls the target's embedding, which Gemma's scales.
        usual_scale = 1.0 if "speculators_model_type" in settings else target_scale
        scale = settings.get("input_embedding_scale", float, usual_scale)
        cap = settings.get("final_logit_softcapping", float, 0.0) or None
        layer = dataclasses.replace(layer, embedding_scale=scale, logit_cap=cap)
        taps = _stated_taps(settings) or _spread_taps(stated_layers or target_layers, count)
    else:
        options = _eagle_options(settings)
        taps = _eagle_taps(settings, target_layers)
        if not settings.get("use_aux_hidden_state", bool, True):
            taps = (FINAL,)
    verifier = settings.get("speculators_config", dict, {}).get("verifier") or {}
    return HeadConfig(
        layer=layer,
        options=options,
        taps=taps,
        target_size=settings.size("target_hidden_size", layer.hidden_size),
        vocabulary=b"",
        own_embedding=EMBEDDING in shapes,
        own_output=OUTPUT in shapes,
        layer_json=layer_settings,
        target_layers=stated_layers,
        target_name=settings.get("target_model_name_or_path", str, verifier.get("name_or_path")),
    )


def read_layer(settings: StoredSettings, count: int, **parts: Any) -> tuple[Config, str]:
    """The settings of `count` layers, and the same as JSON in transformers' present spelling."""
    size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    rope = {"rope_theta": settings.get("rope_theta", float, 10_000.0)}
    rope |= settings.get("rope_parameters", dict, {}) | settings.get("rope_scaling", dict, {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    kinds = settings.get("layer_types", list, [_FULL] * count)[:count]
    if len(kinds) < count or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise CheckpointError(f"layer_types must be {_FULL} or {_SLIDING} for {count} layers")
    # A window is often stated, and unused.
    window = settings.get("sliding_window", int, None)
    if window and settings.stored.get("model_type") == _MUSE:
        window += 1  # it sees keys at that distance too
    stated: JsonObject = {
        "model_type": "qwen3" if parts["qk_norm"] else "llama",
        "vocab_size": settings.size("vocab_size"),
        "hidden_size": size,
        "intermediate_size": settings.size("intermediate_size"),
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("num_key_value_heads", heads),
        "head_dim": settings.size("head_dim", size // heads),
        "hidden_act": settings.get("hidden_act", str, "silu"),
        "rms_norm_eps": settings.get("rms_norm_eps", float, 1e-6),
        "max_position_embeddings": settings.size("max_position_embeddings", 2048),
        "rope_parameters": rope,
        "attention_bias": parts.get("qkv_bias", False),
        "mlp_bias": parts.get("mlp_bias", False),
        "layer_types": kinds,
        "sliding_window": window if _SLIDING in kinds else None,
        "use_sliding_window": _SLIDING in kinds,
    }
    if stated["hidden_act"] not in ACTIVATIONS:
        raise CheckpointError(f"the activation {stated['hidden_act']!r} is not supported")
    head_size, length = stated["head_dim"], stated["max_position_embeddings"]
    rotary = rope_scaling.from_parameters(rope, head_size, length)
    config = Config(
        vocab_size=stated["vocab_size"],
        max_length=length,
        hidden_size=size,
        mlp_size=stated["intermediate_size"],
        heads=heads,
        kv_heads=stated["num_key_value_heads"],
        head_size=head_size,
        layers=tuple(Layer(rotary, window if kind == _SLIDING else None) for kind in kinds),
        activation=stated["hidden_act"],
        norm_epsilon=stated["rms_norm_eps"],
        attention_scale=head_size**-0.5,
        tied_head=False,
        **parts,
    )
    return config, json.dumps(stated, sort_keys=True)


def _stated_taps(settings: StoredSettings) -> tuple[int, ...]:
    """speculators names the layer that a state enters, and the others the one that it leaves."""
    offset = 0 if "speculators_model_type" in settings else 1
    names = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "target_layer_ids")
    ids: list[Json] = next(filter(None, [settings.get(name, list, []) for name in names]), [])
    if not all(type(one) is int and one + offset >= 0 for one in ids):
        raise CheckpointError(f"the target's layer ids must be layer numbers, got {ids}")
    return tuple(one + offset for one in ids)


def _eagle_taps(settings: StoredSettings, target_layers: int) -> tuple[int, ...]:
    """Published ids follow either convention. The usual layers, or the last, reveal which."""
    taps, usual = tuple(sorted(_stated_taps(settings))), usual_taps(target_layers)
    as_stated = tuple(tap - 1 for tap in taps)
    if "speculators_model_type" in settings or not taps:
        return taps or usual
    return as_stated if as_stated == usual or as_stated[-1] == target_layers else taps


def _spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """DFlash's default: one for each of the head's layers."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + n * (target_layers - 4) / (count - 1)) + 1 for n in range(count))


def _eagle_options(settings: StoredSettings) -> EagleOptions:
    flags = {
        one.name: settings.get(one.name, bool, False) for one in dataclasses.fields(EagleOptions)
    }
    if settings.get("speculators_model_type", str, None) != _SELECTOR_KIND:
        return EagleOptions(**flags)
    sizes: JsonObject = {name: settings.size(name) for name in _SELECTOR_SIZES}
    return SelectorOptions(**flags, **sizes)


def _block_options(settings: StoredSettings, layer: Config, shapes: Shapes) -> BlockOptions:
    kind = settings.get("speculators_model_type", str, None)
    is_dspark = "dspark" in str(kind or settings.stored.get("architectures")).lower()
    is_two_way = settings.get("sliding_window_non_causal", bool, kind == "dflash2")
    is_two_way |= settings.stored.get("model_type") == _MUSE
    stated = [settings.get(name, bool, None) for name in ("is_causal", "causal", "causal_head")]
    all_causal = next((value for value in stated if value is not None), None)
    markov_type = settings.get("markov_head_type", str, "vanilla")
    if markov_type not in ("vanilla", "gated", "rnn"):
        raise CheckpointError(f"markov_head_type {markov_type!r} is not supported")

    def size_of(name: str, tensor: str, default: int) -> int:
        stated = settings.get(name, int, default)
        return settings.size(name, stated) if f"{tensor}.weight" in shapes else 0

    convolution = "layers.0.mlp_conv.base_kernel"
    selector = "candidate_selector.hidden_projection"
    options = BlockOptions(
        size=settings.size("block_size", 8 if kind else 16),
        mask_token=settings.get("mask_token_id", int),
        # speculators drafted in place until it began to state this.
        shifted=settings.get("sample_from_anchor", bool, is_dspark and not kind),
        causal=tuple(
            bool(one.window) and not is_two_way if all_causal is None else all_causal
            for one in layer.layers
        ),
        output_multiplier=settings.get("output_multiplier", float, 1.0),
        markov_rank=size_of("markov_rank", "markov_head.markov_w1", 256),
        markov_type=markov_type,
        confidence_inputs=shapes.get("confidence_head.proj.weight", (0,))[-1],
        conv_size=size_of("conv_kernel_size", convolution, 2),
        conv_group=size_of("conv_group_size", convolution, 16),
        selector_rank=size_of("selector_rank", selector, 256),
        selector_top_k=size_of("selector_top_k", selector, 16),
    )
    if not 0 <= options.mask_token < layer.vocab_size:
        raise CheckpointError(f"mask_token_id {options.mask_token} is outside the vocabulary")
    if options.size + options.shifted < 2:
        raise CheckpointError("a block_size of 1 leaves no slot for a draft")
    return options


def speculators_config(config: HeadConfig, draft_vocab_size: int, depth: int) -> JsonObject:
    """The config.json of the `speculators` package, which serving engines read."""
    if isinstance(config.options, EagleOptions):
        if FINAL in config.taps:
            raise ValueError("speculators' format has no way to say use_aux_hidden_state: false")
        has_selector = isinstance(config.options, SelectorOptions)
        kind, name = (_SELECTOR_KIND, "JspecSelector") if has_selector else ("eagle3", "Eagle3")
        own = dataclasses.asdict(config.options)
        own["eagle_aux_hidden_state_layer_ids"] = config.taps
    elif isinstance(config.options, BlockOptions):
        kind, name, own = _block_settings(config.options, config.layer)
        own["aux_hidden_state_layer_ids"] = config.taps
    else:
        raise ValueError("only EAGLE-3 and block heads are saved, not MTP layers or assistants")
    if config.target_size != config.layer.hidden_size:
        own["target_hidden_size"] = config.target_size
    return {
        "architectures": [f"{name}DraftModel"],
        "speculators_model_type": kind,
        "jspec_format_version": FORMAT_VERSION,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {"name_or_path": config.target_name, "architectures": []},
        },
        "transformer_layer_config": json.loads(config.layer_json),
        "draft_vocab_size": draft_vocab_size,
        "num_target_layers": config.target_layers,
        **own,
    }


def _block_settings(options: BlockOptions, layer: Config) -> tuple[str, str, JsonObject]:
    is_two_way = not any(options.causal)
    unsaid = {
        "output_multiplier": options.output_multiplier != 1,
        "input_embedding_scale": layer.embedding_scale != 1,
        "final_logit_softcapping": layer.logit_cap,
        "is_causal": not is_two_way
        and options.causal != tuple(bool(x.window) for x in layer.layers),
    }
    if names := [name for name, is_used in unsaid.items() if is_used]:
        raise ValueError(f"speculators' format has no way to say this head's {names[0]}")
    settings: dict[str, Json] = {
        "block_size": options.size,
        "mask_token_id": options.mask_token,
        "sample_from_anchor": options.shifted,
        "sliding_window_non_causal": is_two_way,
    }
    if options.selector_rank:
        settings |= {"conv_kernel_size": options.conv_size, "conv_group_size": options.conv_group}
        settings |= {
            "selector_rank": options.selector_rank,
            "selector_top_k": options.selector_top_k,
        }
        return "dflash2", "DFlash2", settings
    if not (options.markov_rank or options.confidence_inputs):
        return "dflash", "DFlash", settings
    settings |= {
        "markov_rank": options.markov_rank,
        "markov_head_type": options.markov_type,
        "enable_confidence_head": bool(options.confidence_inputs),
        "confidence_head_with_markov": options.confidence_inputs > layer.hidden_size,
    }
    return "dspark", "DSpark", settings

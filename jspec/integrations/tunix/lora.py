"""Reads the adapters that Qwix adds to a Tunix model.

Qwix keeps an adapter's scale only in private members, which no other file reads.
"""

import re
from typing import Any

import jax
import numpy as np
import qwix
from flax import nnx

from jspec._internal._types import TunixModule
from jspec.models.adapters.adapter import Adapter, Factors, adapter_for
from jspec.models.checkpoints.shards import on_host

_PROJECTION = re.compile(r"lm_head|layers/\d+/(attn|linear_attn|mlp)/\w+_(proj\w*|einsum)")
_GEMMAS_PARTS = {  # which it stacks along the first of the outputs' axes
    "q_einsum": ["q_proj"],
    "kv_einsum": ["k_proj", "v_proj"],
    "qkv_einsum": ["q_proj", "k_proj", "v_proj"],
    "attn_vec_einsum": ["o_proj"],
}


def base_class(model: nnx.Module) -> type:
    """The model's class before Qwix replaced it with a subclass, if it did."""
    return getattr(model, "_unquantized_type", type(model))


def is_only_adapters(params: nnx.State) -> bool:
    """By their names, since a state that came over a network has lost its kinds of variable."""
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params))
    return all(re.search(r"_lora_[ab]\b", path) for path in paths)


def rules_of(model: nnx.Module) -> list[qwix.LoraRule]:
    """The rules that made the model's adapters. Raises a ValueError unless all can be served."""
    provider = getattr(model, "_qwix_provider", None)
    rules = provider._rules if provider else []  # noqa: SLF001, since Qwix has no other way
    if any(rule.weight_qtype is not None or rule.act_qtype is not None for rule in rules):
        raise ValueError("jspec can't roll out a quantised model: unset weight_qtype and act_qtype")
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        if not (rules and _PROJECTION.fullmatch(_name(path[:-1]))):
            raise ValueError(
                f"jspec can't serve the adapter {_name(path)}: it takes those that "
                "qwix.LoraProvider adds to attention, feed-forward layers and lm_head"
            )
    return rules


def adapter_of(model: TunixModule, decoder: Any) -> Adapter | None:
    """The model's adapters as one of jspec's, on the host. None if it has none."""
    rules, factors, alphas = rules_of(model), dict[str, Factors](), dict[str, float]()
    module: TunixModule
    for path, module in nnx.iter_modules(model):
        name, op = ("kernel", "dot_general") if isinstance(module, nnx.Linear) else ("w", "einsum")
        if not hasattr(module, f"{name}_lora_a"):
            continue
        rule = next(
            rule
            for rule in rules
            if re.fullmatch(rule.module_path, _name(module.qwix_path))
            and (not rule.op_names or op in rule.op_names)
        )
        # The first has the weight's summed axes and then the rank, and the second the rest.
        a, b = (on_host(getattr(module, f"{name}_lora_{factor}")[...]) for factor in "ab")
        names, down = _modules_at(path), a.reshape(-1, rule.rank).T
        ups = np.split(b.reshape(rule.rank, -1).T, len(names))
        factors |= {own: Factors(down, up) for own, up in zip(names, ups, strict=True)}
        alphas |= dict.fromkeys(names, float(rule.alpha))
    return adapter_for(decoder, factors, alphas) if factors else None


def _modules_at(path: tuple[Any, ...]) -> list[str]:
    """PEFT's names for one of Tunix's modules."""
    if len(path) == 1:
        return list(path)
    _, layer, owner, name = path
    owner = "self_attn" if owner == "attn" else owner
    return [f"layers.{layer}.{owner}.{part}" for part in _GEMMAS_PARTS.get(name, [name])]


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))

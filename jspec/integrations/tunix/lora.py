"""Merges the adapters that Qwix adds to a Tunix model into the weights that they adapt.

Qwix keeps an adapter's scale only in private members, which no other file reads.
"""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jax import Array

from jspec._types import TunixModule

_PROJECTION = re.compile(r"lm_head|layers/\d+/(attn|linear_attn|mlp)/\w+_(proj\w*|einsum)")


def base_class(model: nnx.Module) -> type:
    """The model's class before Qwix replaced it with a subclass, if it did."""
    return getattr(model, "_unquantized_type", type(model))


def has_adapters(model: nnx.Module) -> bool:
    return bool(nnx.state(model, nnx.LoRAParam))


def rules_of(model: nnx.Module) -> list[qwix.LoraRule]:
    """The rules that made the model's adapters. Raises a ValueError unless all can be merged."""
    provider = getattr(model, "_qwix_provider", None)
    rules = provider._rules if provider else []
    if any(rule.weight_qtype is not None or rule.act_qtype is not None for rule in rules):
        raise ValueError("jspec can't roll out a quantised model: unset weight_qtype and act_qtype")
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        if not (rules and _PROJECTION.fullmatch(_name(path[:-1]))):
            raise ValueError(
                f"jspec can't merge the adapter {_name(path)}: it takes those that "
                "qwix.LoraProvider adds to attention, feed-forward layers and lm_head"
            )
    return rules


def merged(module: TunixModule, rules: list[qwix.LoraRule]) -> Array:
    """The weight of an `nnx.Linear` or of Tunix's `Einsum`, with its adapter if it has one."""
    name, op = ("kernel", "dot_general") if isinstance(module, nnx.Linear) else ("w", "einsum")
    weight = getattr(module, name)[...]
    if not hasattr(module, f"{name}_lora_a"):
        return weight
    rule = next(
        rule
        for rule in rules
        if re.fullmatch(rule.module_path, _name(module.qwix_path))
        and (not rule.op_names or op in rule.op_names)
    )
    a, b = (getattr(module, f"{name}_lora_{factor}")[...] for factor in "ab")
    subscripts = _subscripts(module) if op == "einsum" else "ir,ro->io"
    return _add_product(weight, a, b, rule.alpha / rule.rank, subscripts)


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _subscripts(einsum: TunixModule) -> str:
    """Those that make the weight's shape from the factors, such as "Dr,rNH->DNH"."""
    _, weight, _ = re.split(",|->", einsum.einsum_str)
    _, a, b, _ = re.split(",|->", einsum.w_lora_einsum_str)
    return f"{a},{b}->{weight}"


@functools.partial(jax.jit, static_argnames=["scale", "subscripts"])
def _add_product(weight: Array, a: Array, b: Array, scale: float, subscripts: str) -> Array:
    product = jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)
    return weight + scale * product

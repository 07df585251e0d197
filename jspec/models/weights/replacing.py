"""Giving a model other weights."""

import itertools
import numbers
import os
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from jspec._internal import _mesh, _resharding
from jspec._internal._types import Params, PyTree
from jspec.cpu.matrices import Exact, is_packed
from jspec.encoded import as_array, flatten, is_encoded
from jspec.models.protocol import require_alive
from jspec.models.weights import requantizing

M = TypeVar("M")


class _NamedLeaf(NamedTuple):
    place: int  # among all the leaves of its pytree
    label: str
    path: tuple[str, ...]
    names: tuple[str, ...]  # the parts of `path` that are not mere positions
    value: PyTree

    @property
    def is_array(self) -> bool:
        return hasattr(self.value, "shape")


def with_params(model: M, params: Params) -> M:
    """`model` with other weights. Nothing compiles again, and arrays that fit are not copied.

    Weights are matched by name, and by order where they have no names, as in a list. Floats are
    cast to the model's types, and a weight that lies whole on the host or on one device goes to
    the devices of the one that it replaces. Leaves that are no arrays may be left out.

    JAX does compile once more for arrays that are sharded differently, or are committed to a device
    where the model's were not, as Orbax's are.

    The model keeps its format. A plain matrix in place of a quantised one is quantised likewise,
    and a quantised one in place of a plain one is dequantised.

    Args:
        model: any `Model`.
        params: the `params` of `from_function`, a model of the same kind, its `nnx.State`, or
            their weights in nested or flat dicts, as Orbax and safetensors restore them. Or, for
            a model from `load`, a dict of any of its checkpoint's tensors, by their names there.

    Raises:
        ValueError: naming a weight that is missing, unknown, donated, of another shape or kind, or
            quantised otherwise than the model's.
    """
    if isinstance(params, str | bytes | os.PathLike):
        raise TypeError(
            f"params must be weights, not the name or folder {params!r}: load it first, with "
            "jspec.models.load or jspec.heads.load"
        )
    require_alive("params", params)
    leaves, structure = flatten(model)
    for old, new in _changes(model, params):
        leaves[old.place] = _fitted(old, new)
    return jax.tree.unflatten(structure, leaves)


def placed_like(model: M, old: M) -> M:
    """`model` from `with_params`, with each weight where and as it lay in `old`."""

    def leaf(new: PyTree, stored: PyTree) -> PyTree:
        if not (_is_on_devices(new) and _is_on_devices(stored)):
            return new
        is_on_a_mesh = _mesh.is_on_a_mesh((new, stored))
        return _resharding.moved(new, stored.sharding) if is_on_a_mesh else new

    def weight(new: PyTree, stored: PyTree) -> PyTree:
        if is_packed(stored):
            return jax.tree.map(lambda array: leaf(array, jax.tree.leaves(stored)[0]), new)
        return jax.tree.map(leaf, new, stored) if is_encoded(new) else leaf(new, stored)

    return jax.tree.map(weight, model, old, is_leaf=is_encoded)


def mismatch(noun: str, missing: list[str], unknown: list[str]) -> str:
    """Shows a missing name beside an unknown one, since that often reveals a renaming."""
    return ", and ".join(
        f"{problem} {noun} {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for problem, names in (("lacks", missing), ("has the unknown", unknown))
        if names
    )


def _changes(model: PyTree, params: Params) -> Iterable[tuple[_NamedLeaf, _NamedLeaf]]:
    from jspec.models.checkpoints import updating  # which imports this module

    olds = _weights(model)
    if not updating.has_stored_names(model, params):
        return _pairs(olds, _weights(params))
    fused = updating.fused(model, params)
    return ((olds[place], olds[place]._replace(value=value)) for place, value in fused)


def _weights(tree: PyTree) -> list[_NamedLeaf]:
    """The arrays and numbers among the leaves, which may also be functions or strings."""
    weights = []
    for place, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_encoded)):
        if hasattr(leaf, "shape") or isinstance(leaf, numbers.Number):
            label = jax.tree_util.keystr(keys, simple=True, separator=".") or "with no name"
            named = tuple(key for key in keys if isinstance(key, DictKey | GetAttrKey))
            weights.append(_NamedLeaf(place, label, _parts(keys), _parts(named), leaf))
    return weights


def _parts(keys: KeyPath) -> tuple[str, ...]:
    """The same for nested keys, for "a.b" or "a/b", and for ("a", "b")."""
    parts = re.findall(r"\w+", jax.tree_util.keystr(keys, simple=True, separator="."))
    while parts[-1:] == ["value"]:  # Flax keeps each array in a box, which saving may drop
        parts.pop()
    return tuple(parts)


def _pairs(olds: list[_NamedLeaf], news: list[_NamedLeaf]) -> list[tuple[_NamedLeaf, _NamedLeaf]]:
    if [old.path for old in olds] == [new.path for new in news]:
        return list(zip(olds, news, strict=True))
    # Either side may sit inside wrappers that the other lacks, such as {"params": ...}.
    old_paths, new_paths = max(
        itertools.product(_unwrappings(olds), _unwrappings(news)),
        key=lambda sides: len(set(sides[0]) & set(sides[1])),
    )
    by_path = dict(zip(old_paths, olds, strict=True))
    pairs, unknown = [], []
    for path, new in zip(new_paths, news, strict=True):
        if path in by_path:
            pairs.append((by_path.pop(path), new))
        else:
            unknown.append(new)
    matched = {old.place for old, _ in pairs}
    missing = [old for old in olds if old.is_array and old.place not in matched]
    if not missing and not unknown:
        return pairs
    for wanted in (olds, [old for old in olds if old.is_array]):
        if len(wanted) == len(news) and _order_decides(wanted, news):
            return list(zip(wanted, news, strict=True))
    problem = mismatch("weight", [old.label for old in missing], [new.label for new in unknown])
    raise ValueError(f"params {problem}: the model has {len(olds)} weights, params {len(news)}")


def _unwrappings(weights: list[_NamedLeaf]) -> list[list[tuple[str, ...]]]:
    """The paths as they are, then without more and more of the start that they all share."""
    paths = [weight.path for weight in weights]
    shared = _shared_length(paths)
    return [[path[depth:] for path in paths] for depth in range(shared + 1)]


def _shared_length(paths: list[tuple[str, ...]]) -> int:
    levels = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))


def _order_decides(olds: list[_NamedLeaf], news: list[_NamedLeaf]) -> bool:
    """Whether pairing by order goes against no name."""
    if len({old.names for old in olds}) == 1:
        # The model names nothing. But dicts sort "10" before "2", so their order may mislead.
        return not any(re.search(r"\d", name) for new in news for name in new.names)
    wrappers = _shared_length([new.names for new in news])
    # A list of layers, say, still names the weights inside each layer.
    return all(
        _is_subsequence(new.names[wrappers:], old.path) for old, new in zip(olds, news, strict=True)
    )


def _is_subsequence(names: tuple[str, ...], path: tuple[str, ...]) -> bool:
    rest = iter(path)
    return all(name in rest for name in names)


def _fitted(old: _NamedLeaf, new: _NamedLeaf) -> PyTree:
    """The new value, with the type of the old one and on its devices."""
    value, shape = new.value, np.shape(old.value)
    dtype, given = jnp.result_type(old.value), jnp.result_type(value)
    floats = jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(given, jnp.floating)
    if jnp.shape(value) != shape or not (floats or given == dtype):
        raise ValueError(
            f"the model's weight {old.label} is {dtype}{list(shape)}, "
            f"but the given {new.label} is {given}{list(jnp.shape(value))}"
        )
    form, given_form = requantizing.form_of(old.value), requantizing.form_of(value)
    if given_form:
        value = requantizing.with_dtype(value, dtype)
        if form == given_form:
            return value
        if form:  # rounding twice would lose more, and taking it as it is would change the model
            raise ValueError(
                f"the model's weight {old.label} is {form}, but the given {new.label} is "
                f"{given_form}: give plain weights, or load those as a new model"
            )
    if isinstance(value, Exact) and isinstance(old.value, Exact) and given == dtype:
        return value
    value = as_array(value)
    if given != dtype and (old.is_array or new.is_array):
        value = value.astype(dtype) if new.is_array else np.asarray(value, dtype)
    if form:
        return requantizing.quantized_like(old.value, value)
    stored = old.value.words if is_packed(old.value) else old.value
    if not _is_on_devices(stored):
        return value
    if given_form and stored is old.value and stored.committed:  # decoding may have gathered it
        return _resharding.moved(value, stored.sharding)
    return _placed_like(stored, value)


def _placed_like(old: jax.Array, value: jax.Array | np.ndarray) -> jax.Array:
    if isinstance(value, np.ndarray):  # or every pass would copy it there
        return jax.device_put(value, old.sharding if old.committed else None)
    # Left on one device, restored weights would undo the model's sharding.
    is_whole = _is_on_devices(value) and len(value.sharding.device_set) == 1
    if is_whole and old.committed and value.sharding.device_set != old.sharding.device_set:
        return jax.device_put(value, old.sharding)
    return value


def _is_on_devices(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

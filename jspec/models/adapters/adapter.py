"""LoRA adapters: making one, and applying it to a model."""

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks
from jspec._internal._pytree import Pytree, static
from jspec.encoded import Adjusted, Matrix
from jspec.models.checkpoints.architectures import NESTED_PREFIX, qwen3_5
from jspec.models.checkpoints.architectures.base import HEAD, Architecture
from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.layout import describe
from jspec.models.checkpoints.updating import architecture_of
from jspec.models.config import Config
from jspec.models.protocol import Model, defines

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

M = TypeVar("M")

OUTPUT_LAYER = HEAD.removesuffix(".weight")
_ALL_LINEAR = "all-linear"


class Factors(NamedTuple):
    """PEFT's `lora_A` and `lora_B` of one module."""

    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]


@dataclasses.dataclass(frozen=True)
class AdapterSettings:
    """The static part of an `Adapter`.

    Attributes:
        alphas: each module's. Its update is `alpha / rank * b @ a`.
        prefix: of the modules' names in PEFT, but for the output layer's.
        transposed: whether the checkpoint stores its matrices [inputs, outputs].
    """

    alphas: tuple[tuple[str, float], ...]
    prefix: str
    transposed: bool
    base_model: str | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def alpha_of(self) -> dict[str, float]:
        return dict(self.alphas)


class Adapter(Pytree):
    """A LoRA adapter: a pytree of only its trainable arrays.

    Attributes:
        factors: `(a, b)` by the name of each module, such as "layers.0.self_attn.q_proj". They
            are [rank, inputs] and [outputs, rank].
        settings: its scales, and what saving needs. Static.
    """

    factors: dict[str, Factors]
    settings: AdapterSettings = static()

    @property
    def rank(self) -> int:
        """The highest of its modules'."""
        return max(len(a) for a, _ in self.factors.values())

    def scale(self, module: str) -> float:
        """What that module's `b @ a` is multiplied by."""
        return self.settings.alpha_of[module] / len(self.factors[module].a)


class Site(NamedTuple):
    """A matrix of the decoder that can be adapted. It may fuse several of PEFT's modules."""

    path: tuple[Any, ...]  # to its `Linear`; empty for the output layer
    weight: Weight

    @property
    def modules(self) -> dict[str, int]:
        """Their names, and their numbers of outputs."""
        shapes = dataclasses.replace(self.weight, transposed=False).stored_shapes
        return {name.removesuffix(".weight"): shape[0] for name, shape in shapes.items()}

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def layer_in(self, model: "Decoder") -> Any:
        """Its `Linear`, or for the output layer the model itself."""
        layer: Any = model
        for step in self.path:
            layer = layer[step] if isinstance(step, int) else getattr(layer, step)
        return layer

    def fused(self, ups: list[Any]) -> Any:
        """[outputs, R] in the order of the matrix's rows, from each module's own."""
        shape = self.weight.shape[0], ups[0].shape[1]
        return dataclasses.replace(self.weight, shape=shape, transposed=False).joined(ups)


def create_adapter(
    key: Array,
    model: Model,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
) -> Adapter:
    """A new float32 LoRA adapter, which changes nothing until it is trained.

    Args:
        key: for `a`, which starts as in PEFT. `b` starts at zero.
        model: from `load`, plain or quantised.
        rank: of each module's update.
        alpha: the update is `alpha / rank * b @ a`. By default it equals `rank`.
        targets: as PEFT's `target_modules`: ends of names, such as `["q_proj", "v_proj"]`, or a
            regular expression for whole names. By default every linear layer but "lm_head".
            Routers, routed experts and embeddings can't be adapted.
    """
    rank = _checks.count("rank", rank)
    alpha = rank if alpha is None else alpha
    if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ValueError(f"alpha must be a number above 0, got {alpha!r}")
    shapes = module_shapes(model)
    names = _targeted(shapes, targets, naming_of(model).prefix)

    def start(key: Array, outputs: int, inputs: int) -> Factors:
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -(inputs**-0.5), inputs**-0.5)
        return Factors(a, jnp.zeros((outputs, rank), jnp.float32))

    keys = zip(names, jax.random.split(key, len(names)), strict=True)
    factors = {name: start(own, *shapes[name]) for name, own in keys}
    return adapter_for(model, factors, dict.fromkeys(names, float(alpha)))


def with_adapter(model: M, adapter: Adapter) -> M:
    """A `Model` that computes with both. It is pure and differentiable, and copies no weight."""
    from jspec._internal._flax import nnx

    require_fit(model, adapter)
    copy: Any = jax.tree.map(lambda leaf: leaf, model)
    if OUTPUT_LAYER in adapter.factors and copy.head is None:  # PEFT adapts only that use of it
        copy.head = nnx.data(nnx.Param(copy.embedding[...]))
        copy.config = dataclasses.replace(copy.config, tied_head=False)
    for site in sites_of(copy):
        if adapter.factors.keys() & site.modules.keys():
            param = site.layer_in(copy).weight if site.path else copy.head
            param.set_value(_beside(param[...], *_fused_factors(site, adapter)))
    return copy


def adapter_for(model: Any, factors: dict[str, Factors], alphas: dict[str, float]) -> Adapter:
    naming, by_name = naming_of(model), tuple(sorted(alphas.items()))
    settings = AdapterSettings(by_name, naming.prefix, naming.transposed, model.config.name)
    return Adapter(dict(sorted(factors.items())), settings)


def require_fit(model: Any, adapter: Adapter) -> None:
    if not isinstance(adapter, Adapter):
        raise TypeError(
            "adapter must come from jspec.models.create_adapter or load_adapter, got a "
            f"{type(adapter).__name__}"
        )
    shapes = module_shapes(model)
    for name, (a, b) in adapter.factors.items():
        if name not in shapes:
            raise ValueError(f"the adapter changes {name}, which is no linear layer of this model")
        outputs, inputs = shapes[name]
        if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
            raise ValueError(
                f"the adapter has {list(a.shape)} and {list(b.shape)} for {name}, which has "
                f"{inputs} inputs and {outputs} outputs: was it made for another model?"
            )


def naming_of(model: Any) -> Architecture:
    """A decoder that came from no checkpoint goes by Qwen3.5's names, which include Llama's."""
    naming = architecture_of(model) or qwen3_5.QWEN3_5_MOE
    return dataclasses.replace(naming, prefix=NESTED_PREFIX) if model.config.is_nested else naming


def sites_of(model: Any) -> list[Site]:
    if not defines(model, "score_packed"):
        raise TypeError(
            f"only a model from jspec.models.load takes adapters, got a {type(model).__name__}"
        )
    return _sites(model.config)


def module_shapes(model: Any) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that can be adapted."""
    sites = sites_of(model)
    return {name: (size, site.inputs) for site in sites for name, size in site.modules.items()}


def full_name(module: str, prefix: str) -> str:
    return module if module == OUTPUT_LAYER else prefix + module


@functools.lru_cache(maxsize=8)
def _sites(config: Config) -> list[Site]:
    from jspec._internal._flax import nnx
    from jspec.models.decoder import Decoder
    from jspec.models.layers.basic import Linear

    blank = Decoder.blank(config)
    naming = naming_of(blank)

    def linears() -> Iterator[Site]:
        for path, layer in nnx.iter_modules(blank):
            if isinstance(layer, Linear) and path[-1] != "router":
                parts, shape = [*map(str, path), "weight"], layer.weight.get_value().shape
                yield Site(path, describe(parts, shape, config, naming.tensors, naming.transposed))

    head = Weight((HEAD,), (config.vocab_size, config.hidden_size), None, False)
    return [*linears(), Site((), head)]


def _targeted(modules: Collection[str], targets: object, prefix: str) -> list[str]:
    if targets is None or targets == _ALL_LINEAR:
        return [name for name in modules if name != OUTPUT_LAYER]
    if isinstance(targets, str):
        patterns = {targets: targets}
    elif isinstance(targets, Collection) and targets:
        patterns = {target: rf"(.*\.)?{re.escape(target)}" for target in targets}
    else:
        raise ValueError(f"targets must be some names or a regular expression, got {targets!r}")
    chosen = set[str]()
    for target, pattern in patterns.items():
        found = {name for name in modules if re.fullmatch(pattern, full_name(name, prefix))}
        if not found:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in modules}))
            raise ValueError(
                f"the target {target!r} matches no linear layer: give a list of any of {known}. "
                "Routers, routed experts and embeddings can't be adapted"
            )
        chosen |= found
    return [name for name in modules if name in chosen]


def _fused_factors(site: Site, adapter: Adapter) -> tuple[Array, Array]:
    """[outputs, R] and [R, inputs]. Each module has its own part of R."""
    own = {name: adapter.factors[name] for name in site.modules if name in adapter.factors}

    def up(module: str, outputs: int) -> Array:
        blocks = [
            b * adapter.scale(name) if name == module else jnp.zeros((outputs, len(a)), b.dtype)
            for name, (a, b) in own.items()
        ]
        return jnp.concatenate(blocks, axis=1)

    ups = [up(module, outputs) for module, outputs in site.modules.items()]
    return site.fused(ups), jnp.concatenate([a for a, _ in own.values()])


def _beside(matrix: Matrix, up: Array, down: Array) -> Adjusted:
    if not isinstance(matrix, Adjusted):
        return Adjusted(matrix, None, (up, down))
    if matrix.low_rank is not None:
        up = jnp.concatenate([matrix.low_rank[0], up], axis=1)
        down = jnp.concatenate([matrix.low_rank[1], down])
    return matrix.replace(low_rank=(up, down))

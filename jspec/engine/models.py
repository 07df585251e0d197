"""The target and the drafter, as the engine runs them."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jspec.drafters import Drafter
from jspec.engine.adapters import HeldAdapter
from jspec.engine.drafts.speculation import Speculation, for_rule
from jspec.models.protocol import Model, require_alive
from jspec.rules import Coupled, Rule


@dataclasses.dataclass(frozen=True, eq=False)
class Models:
    """What the engine decodes with. It shares no container with the user's models.

    Attributes:
        quantized: the drafter to use where drafts can't change a token, if it is another.
        version: of the weights, as `set_params` gave it.
        stamp: the same object for as long as the weights are the same.
        lineage: if not None, the same object for as long as running requests keep their KV cache.
        adapters: by identity. It is the same object for as long as they are the same.
    """

    target: Model
    speculation: Speculation | None = None
    quantized: Drafter | None = None
    version: int = 0
    stamp: object = None
    lineage: object = None
    adapters: Mapping[int, HeldAdapter] = dataclasses.field(default_factory=dict)

    @property
    def keeps_prefixes(self) -> bool:
        """While the engine is idle. NumPy's arrays could change unseen."""
        return not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self.target))

    def require_alive(self) -> None:
        require_alive("the model", (self.target, self.speculation and self.speculation.drafter))

    def speculation_for(self, rule: Rule) -> Speculation | None:
        if self.speculation and self.quantized and isinstance(rule, Coupled):
            return dataclasses.replace(self.speculation, drafter=self.quantized)
        return for_rule(self.speculation, rule)

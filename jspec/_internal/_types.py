"""Aliases of `Any`, for values whose type a model, a drafter or a library chooses."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
Params: TypeAlias = PyTree  # a model's weights
Cache: TypeAlias = PyTree  # as a model's `init_cache` makes it
Notes: TypeAlias = PyTree  # as an observer's `init_notes` makes them
DrafterState: TypeAlias = PyTree  # as a drafter's `init` makes it
Carry: TypeAlias = PyTree  # of a traced loop

Ref: TypeAlias = Any  # a Pallas kernel's operand, or the array that stands in for it in jnp
Index: TypeAlias = Any  # what goes between the brackets of an array or a `Ref`

Json: TypeAlias = Any  # parsed, and not yet checked
JsonObject: TypeAlias = dict[str, Json]

# transformers is imported only when it is needed, and type checkers don't follow it.
HfTokenizer: TypeAlias = Any

TunixModule: TypeAlias = Any  # its families have like attributes, but no common class

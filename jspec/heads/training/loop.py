"""`train`, the ready-made loop."""

import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec.heads.creating import token_ids
from jspec.heads.head import Head, require_head
from jspec.heads.targets import as_tapped
from jspec.heads.training.examples import Example, Examples
from jspec.heads.training.losses import checked_depth
from jspec.heads.training.trainer import Trainer, longest_text, usual_batch_size
from jspec.models.protocol import Model, TappedModel

_USUAL_EPOCHS = 3


def train(
    head: Head,
    target: Model,
    sequences: Iterable[Numbers | tuple[Numbers, Numbers]],
    *,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    depth: int | None = None,
    seed: int = 0,
    on_step: Callable[[int, dict[str, np.ndarray]], None] | None = None,
) -> Head:
    """Returns a trained copy of `head`, with the same types and sharding.

    It ends at the first of `epochs`, `steps` and `minutes`, or after three epochs if none is given.
    It reads no more sequences than `steps` can use, and for no more than half of `minutes`.

    They wait in a folder under `TMPDIR`, so memory doesn't grow with their number. On a CPU the
    target's hidden states wait there too: up to 16 GB, and at most half of the free space.

    Args:
        head: from `create` or `load`.
        target: the model, which isn't changed.
        sequences: any iterable of `(prompt_ids, answer_ids)` pairs, or of plain lists of ids that
            are learned whole. The target's own answers are best. Only the first 2,048 tokens count.
        epochs: passes over the sequences.
        steps: of the optimiser.
        minutes: of wall-clock time.
        batch_size: sequences in a step; by default 4 on a CPU and 8 for each device elsewhere.
        learning_rate: the peak for `optimizer`; by default it follows the hidden size.
        depth: as in `loss`.
        seed: for the order of the sequences.
        on_step: is given each step's number, and the metrics of `loss` with the "loss" itself.
    """
    began = time.monotonic()
    require_head(head)
    target = as_tapped(target)
    head.require_target(target)
    amounts = {"epochs": epochs, "minutes": minutes, "learning_rate": learning_rate}
    for name, value in amounts.items():
        if value is not None:
            amount = _checks.floats(name, value)
            _checks.require(name, amount, lambda x: (x > 0) & (x < math.inf), "above 0")
    steps = None if steps is None else _checks.count("steps", steps)
    batch_size = usual_batch_size(target) if batch_size is None else batch_size
    batch_size, depth = _checks.count("batch_size", batch_size), checked_depth(head, depth)
    if epochs is steps is minutes is None:
        epochs = _USUAL_EPOCHS

    with tempfile.TemporaryDirectory(prefix="jspec-") as folder:
        examples = Examples(Path(folder), keeps_states=epochs is None or epochs > 1)
        read, cut, limit = 0, 0, longest_text(target)
        for sequence in sequences:
            tokens, first = _joined(sequence, target)
            read += 1
            if min(len(tokens), limit) > max(first, 2):
                examples.append(Example(tokens[:limit], first))
                cut += len(tokens) > limit
            has_enough = steps and len(examples) >= steps * batch_size
            if has_enough or (minutes and time.monotonic() - began > 60 * minutes / 2):
                break
        if not len(examples):
            raise ValueError(
                "sequences holds nothing to learn: no answer ends a text of 3 tokens or more"
            )
        if (left_out := read - len(examples)) or cut:
            warnings.warn(
                f"of {read} sequences, {cut} were cut to {limit} tokens, and {left_out} "
                "were left out for having no answer token within that, or under 3 tokens in all",
                stacklevel=2,
            )
        trainer = Trainer(
            head,
            target,
            examples,
            batch_size=batch_size,
            learning_rate=learning_rate,
            depth=depth,
            seed=_checks.count("seed", seed, 0),
        )

        def progress() -> float:
            spent = (time.monotonic() - began) / 60
            shares = (trainer.epochs, epochs), (trainer.steps, steps), (spent, minutes)
            return max(done / limit for done, limit in shares if limit)

        while (share := progress()) < 1 or not trainer.steps:
            metrics = jax.device_get(trainer.step(share))
            if on_step:
                on_step(trainer.steps, metrics)

    def as_before(new: jax.Array, old: jax.Array) -> jax.Array:
        new = new.astype(old.dtype)
        return jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new

    return jax.tree.map(as_before, trainer.head, head)


def _joined(sequence: Any, target: TappedModel) -> tuple[np.ndarray, int]:
    """Its tokens, and where the answer begins."""
    if isinstance(sequence, str) or not hasattr(sequence, "__len__"):
        raise TypeError(
            "each of sequences must be token ids or a (prompt_ids, answer_ids) pair, "
            f"got a {type(sequence).__name__}"
        )
    is_pair = isinstance(sequence, tuple | list) and len(sequence) == 2 and np.ndim(sequence[0]) > 0
    parts = sequence if is_pair else ((), sequence)
    prompt, answer = (token_ids("sequences", part, target.vocab_size) for part in parts)
    return np.concatenate([prompt, answer]), len(prompt)

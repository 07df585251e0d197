"""Tokens a step on prompts that a head has not learned from."""

from collections.abc import Sequence

import jax
import numpy as np

from jspec.decode import generate
from jspec.drafters import Combined, DraftHead
from jspec.heads.head import Head
from jspec.llm.drafter_choice import free_drafters
from jspec.models.protocol import Model

NODES = 8


def tokens_per_step(
    target: Model,
    head: Head | None,
    prompts: Sequence[np.ndarray],
    budget: int,
    eos_ids: Sequence[int],
) -> float:
    """Measured greedily, with the free drafters and `head` if there is one."""
    own = [] if head is None else [DraftHead(head)]
    lengths = np.array([len(prompt) for prompt in prompts])
    padded = np.stack([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts])
    out = generate(
        *(jax.random.key(0), target, padded, lengths),
        max_new_tokens=budget,
        drafter=Combined(*free_drafters(), *own, nodes=NODES),
        eos_ids=eos_ids,
    )
    return int(out.lengths.sum()) / max(int(out.steps.sum()), 1)

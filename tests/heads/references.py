"""Draft logits from the training passes of speculators' heads. Needs PyTorch.

The results are laid out as make_oracles.py describes, for every root from 1 that fits.
"""

import sys
import types
from unittest import mock

import torch


def import_speculators():
    # Its models take one type alias from its data loader, which needs a dozen more packages.
    sys.modules.setdefault("speculators.train.data", types.SimpleNamespace(BatchType=dict))
    import speculators

    return speculators


def eagle_chains(model, tokens, features, depth):
    """`tokens` is [T], and `features` is [1, T, taps * H]."""
    from speculators.models.eagle3 import shift_batch

    length = torch.arange(len(tokens))
    unused = dict.fromkeys(["verifier_last_hidden_states", "loss_mask", "lengths"], length)
    batch = shift_batch(
        {"input_ids": tokens, "hidden_states": features[0], "position_ids": length} | unused
    )
    batch = {name: batch[name][None] for name in ("input_ids", "hidden_states", "position_ids")}
    logits = []
    with model.lm_head.register_forward_hook(lambda _, given, result: logits.append(result[0])):
        model(**batch, document_ids=torch.zeros_like(batch["input_ids"]), ttt_steps=depth)
    return {"logits": torch.stack(logits, 1)[:-depth]}


def block_chains(model, tokens, features):
    """As `eagle_chains`, to the depth of the head's block."""
    size, first = model.block_size, 0 if model.config.sample_from_anchor else 1
    count = len(tokens) - 1 - (size - first)
    # It takes no root from the last block of a text.
    tokens = torch.nn.functional.pad(tokens, (0, 1))[None]
    features = torch.nn.functional.pad(features, (0, 0, 0, 1))
    position = torch.arange(tokens.shape[1])[None]
    batch = {
        "hidden_states": features,
        "input_ids": tokens,
        "loss_mask": (position >= 1) & (position <= count),
        "verifier_last_hidden_states": features[..., : model.hidden_size],
        "document_ids": torch.zeros_like(tokens),
        "max_anchors": count,
    }
    if hasattr(model, "candidate_selector"):
        # Its loss swaps the label in among the candidates, which drafting can't do.
        states, base, _, _, slots = model._backbone_forward(**batch)
        previous = model._predecessor_ids(tokens, slots).reshape(1, -1)
        candidates, scores = model.candidate_selector.select(base, states, previous)
        found = {"logits": torch.full_like(base, -torch.inf).scatter(-1, candidates, scores)}
    else:
        module = sys.modules[type(model).__module__]
        with mock.patch.object(module, "compute_metrics", return_value=(0, {})) as loss:
            model(**batch)
        found = {"logits": loss.call_args.args[0]}
        if getattr(model, "confidence_head", None):
            found["chances"] = loss.call_args.args[2].sigmoid()
    return {name: x[0].unflatten(0, (count, size))[:, first:] for name, x in found.items()}

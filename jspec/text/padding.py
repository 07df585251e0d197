"""Padding in token ids that come without an attention mask."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from jspec.text.tokenizer import Tokenizer


class Padding:
    """Takes it off a row's ends, or refuses the row if its padding could also be text.

    Args:
        tokenizer: names the padding token. One that has none is padded with its end token.
        eos_ids: the model's.
        rows: the call's ids that have no mask, if they may have been padded together.
    """

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: Collection[int], rows: Sequence[np.ndarray] = ()
    ) -> None:
        self._pad, self._start, self._end, unknown = (
            getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "bos", "eos", "unk")
        )
        self._is_only_padding = self._pad not in (None, self._start, self._end, unknown, *eos_ids)
        # Rows of one length may be a padded batch, where even one token can be padding.
        is_batch = len({len(row) for row in rows}) == 1 and len(rows[0]) > 0
        self._starts_differ = is_batch and len({row[0] for row in rows}) > 1
        self._ends_differ = is_batch and len({row[-1] for row in rows}) > 1

    def strip(self, ids: np.ndarray) -> np.ndarray:
        if len(ids) < 2:
            return ids
        if self._is_only_padding:
            real = np.flatnonzero(ids != self._pad)
            ids = ids[real[0] : real[-1] + 1] if len(real) else ids[:0]
        for token in {self._pad, self._end} - {None}:
            # A text may start with one start token, and end with one end token.
            may_lead = token != self._pad or token == self._start
            is_filler = token == self._pad or self._pad is None
            leading = int(may_lead and not (is_filler and self._starts_differ))
            trailing = int(token == self._end and not (is_filler and self._ends_differ))
            if _has_run(ids, token, leading + 1) or _has_run(ids[::-1], token, trailing + 1):
                raise ValueError(
                    f"these token ids start or end with {token}, which may be padding or text: "
                    'give the tokenizer\'s whole output, or {"input_ids": ids, "attention_mask": '
                    "mask}, with a mask of ones if it is text"
                )
        return ids

    def is_evident(self, ids: np.ndarray) -> bool:
        """For callers that can give no mask, and so must be trusted with a single end token."""
        least = 1 if self._is_only_padding else 2
        edges = itertools.product((ids, ids[::-1]), {self._pad, self._end} - {None})
        return any(
            _has_run(edge, token, least if token == self._pad else 2) for edge, token in edges
        )


def _has_run(ids: np.ndarray, token: int | None, length: int) -> bool:
    return len(ids) >= length and bool((ids[:length] == token).all())

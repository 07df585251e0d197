"""What a chat template writes between the messages."""

import logging
import re
from typing import Any

logger = logging.getLogger("jspec")

_MARK = "7301986425"  # digits, which no template escapes or changes
_CHATS = ("user", "assistant", "user"), ("system", "user")

Turn = tuple[str | None, str]  # the roles before and after; None is the text's start


def separators(tokenizer: Any) -> dict[Turn, str]:
    """For each turn that its template can write. A blank at the end belongs to the next word."""
    found: dict[Turn, str] = {}
    for roles in _CHATS:
        chat = [{"role": role, "content": f"{_MARK}{n}"} for n, role in enumerate(roles)]
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # there may be no template, and they raise what they like
            logger.info("a chat of %s won't be translated for the draft: %r", roles, error)
            continue
        parts = re.split(rf"{_MARK}(\d)", text)
        if parts[1::2] == [str(n) for n in range(len(roles))]:
            turns = zip((None, *roles), roles, strict=False)
            found |= {turn: part.rstrip(" ") for turn, part in zip(turns, parts[::2], strict=False)}
    return found

"""Chat messages, in the forms that people write them, as the text that a model expects."""

from jspec.text.chat.messages import is_message
from jspec.text.chat.rendering import checked_template_kwargs, render

__all__ = ["checked_template_kwargs", "is_message", "render"]

"""The host side of `LLM`: tokenizers, chats, stop strings and results."""

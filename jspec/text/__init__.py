"""The host side of `LLM`: tokenizers, batching of many prompts, and tuning. Internal."""

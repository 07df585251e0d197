"""The supported architectures. Each family has a file, which serves both loading and saving."""

from jspec.models.checkpoints.architectures import gemma, gpt2, llama, mistral, qwen

# By `model_type` in config.json.
ARCHITECTURES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
}

# The multimodal types, and what the `text_config` of each may leave unsaid.
MULTIMODAL: dict[str, dict[str, object]] = {
    "gemma3": {"model_type": "gemma3_text"},
}

"""The supported architectures. Each family has a file, which serves both loading and saving."""

from jspec.models.checkpoints.architectures import (
    gemma,
    gemma4,
    gpt2,
    granite,
    llama,
    mistral,
    olmo,
    qwen,
    qwen3_5,
    qwen3_moe,
    smollm3,
)

# By `model_type` in config.json.
ARCHITECTURES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MINISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "smollm3": smollm3.SMOLLM3,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
}

# The multimodal types, and what the `text_config` of each may leave unsaid.
MULTIMODAL: dict[str, dict[str, object]] = {
    "gemma3": {"model_type": "gemma3_text"},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}
# Those that transformers opens whole, with the text model's modules under `NESTED_PREFIX`.
NESTED = ("gemma3", "gemma4", "gemma4_unified", "mistral3")
NESTED_PREFIX = "model.language_model."

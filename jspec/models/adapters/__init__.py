"""LoRA adapters: one on a model, or many in a pass."""

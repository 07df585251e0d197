"""The KV cache: who holds which pages, and the arrays on the device."""

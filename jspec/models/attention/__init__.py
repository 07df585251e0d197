"""Attention, softmax and linear, and the caches that it reads."""

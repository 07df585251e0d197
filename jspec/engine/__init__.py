"""The host's side of an `LLM`: rows, compiled programs, kept prefixes and the choice of size."""

"""Making a head from nothing but prompts, in a given time: what `jspec train` does."""

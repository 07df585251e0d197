"""The decoder's passes over whole texts, for a trainer."""

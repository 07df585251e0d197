"""Helpers that know nothing of decoding: checks, devices, meshes, pytrees and programs."""

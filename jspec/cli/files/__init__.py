"""Prompt files and result files."""

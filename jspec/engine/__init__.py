"""Requests in, tokens out. Read `request`, `engine`, `scheduler` and `runner` first."""

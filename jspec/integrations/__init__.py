"""Adapters through which other frameworks call jspec. Each needs an optional extra."""

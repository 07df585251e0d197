"""Splits a chat's answer, as it arrives, into reasoning, content and tool calls."""

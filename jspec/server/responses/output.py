"""A response's output items, and the events that tell of them as they grow."""

import dataclasses
import secrets
from collections.abc import Collection

from jspec._internal._types import JsonObject

REASONING, MESSAGE, CALL = "reasoning", "message", "function_call"

_ID_PREFIXES = {REASONING: "rs", MESSAGE: "msg", CALL: "fc"}
_TEXT_NAMES = {REASONING: "reasoning_text", MESSAGE: "output_text", CALL: "function_call_arguments"}


@dataclasses.dataclass
class _OutputItem:
    """`call` is the first delta of a chat's tool call."""

    kind: str
    index: int
    call: JsonObject
    pieces: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._id = f"{_ID_PREFIXES[self.kind]}_{secrets.token_hex(16)}"

    def whole(self, status: str) -> JsonObject:
        fields = {"id": self._id, "type": self.kind, "status": status}
        if self.kind == CALL:
            names = {"call_id": self.call["id"], "name": self.call["function"]["name"]}
            return fields | names | {"arguments": "".join(self.pieces)}
        own: JsonObject = {"role": "assistant"} if self.kind == MESSAGE else {"summary": []}
        return fields | own | {"content": [self._part()] if self.pieces else []}

    def opening(self) -> list[JsonObject]:
        return [self._item_event("added", "in_progress"), *self._part_events("added")]

    def growth(self, text: str) -> JsonObject:
        self.pieces.append(text)
        return self._text_event("delta", delta=text)

    def closing(self, status: str) -> list[JsonObject]:
        text = "".join(self.pieces)
        if self.kind == CALL:
            done = self._text_event("done", arguments=text, name=self.call["function"]["name"])
        else:
            done = self._text_event("done", text=text)
        return [done, *self._part_events("done"), self._item_event("done", status)]

    def _part(self) -> JsonObject:
        part = {"type": _TEXT_NAMES[self.kind], "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": []} if self.kind == MESSAGE else part

    def _item_event(self, what: str, status: str) -> JsonObject:
        kind = f"response.output_item.{what}"
        return {"type": kind, "output_index": self.index, "item": self.whole(status)}

    def _part_events(self, what: str) -> list[JsonObject]:
        return [] if self.kind == CALL else [self._event(f"content_part.{what}", part=self._part())]

    def _text_event(self, what: str, **fields: object) -> JsonObject:
        event = self._event(f"{_TEXT_NAMES[self.kind]}.{what}", **fields)
        return event | {"logprobs": []} if self.kind == MESSAGE else event

    def _event(self, kind: str, **fields: object) -> JsonObject:
        event = {"type": f"response.{kind}", "item_id": self._id, "output_index": self.index}
        return event | fields if self.kind == CALL else event | {"content_index": 0} | fields


class ResponseOutput:
    """One item is open at a time. Each method returns the events for what it did.

    Attributes:
        items: those that are closed.
    """

    def __init__(self) -> None:
        self.items: list[JsonObject] = []
        self._open: _OutputItem | None = None
        self._whole_calls: Collection[int] = ()

    def add(self, delta: JsonObject, whole_calls: Collection[int]) -> list[JsonObject]:
        """From what a chat's message has gained. `whole_calls` are by index."""
        self._whole_calls, calls = whole_calls, delta.get("tool_calls", [])
        events = self._add_text(REASONING, delta.get("reasoning_content"))
        if calls and "id" not in calls[0]:  # the rest of the open one
            events += self._add_text(CALL, calls[0]["function"]["arguments"])
        events += self._add_text(MESSAGE, delta.get("content"))
        for call in (call for call in calls if "id" in call):
            events += self._begin(CALL, call) + self._add_text(CALL, call["function"]["arguments"])
        return events

    def finish(self, status: str) -> list[JsonObject]:
        """Clients expect an answer that is complete to have more than a thought."""
        events = []
        if status == "completed" and (self._open is None or self._open.kind == REASONING):
            events = self._begin(MESSAGE, {})
            assert self._open is not None
            self._open.pieces.append("")
        return events + self._close(status)

    def _add_text(self, kind: str, text: str | None) -> list[JsonObject]:
        if not text:
            return []
        events = [] if self._open and self._open.kind == kind else self._begin(kind, {})
        assert self._open is not None
        return [*events, self._open.growth(text)]

    def _begin(self, kind: str, call: JsonObject) -> list[JsonObject]:
        events = self._close("completed")
        self._open = _OutputItem(kind, len(self.items), call)
        return events + self._open.opening()

    def _close(self, status: str) -> list[JsonObject]:
        item, self._open = self._open, None
        if item is None:
            return []
        if item.kind == CALL:
            status = "completed" if item.call["index"] in self._whole_calls else "incomplete"
        self.items.append(item.whole(status))
        return item.closing(status)

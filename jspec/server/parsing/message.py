"""An answer's message, as its parts are found."""

import contextlib
import secrets
import string
from collections.abc import Sequence
from typing import NamedTuple

from jspec._internal._types import JsonObject
from jspec.server.parsing.calls import FoundCall
from jspec.server.parsing.cursor import Mismatch
from jspec.server.parsing.values import Write, discard, json_of, whole_value
from jspec.text.chat.fitting import ID_LENGTH

CONTENT, REASONING = "content", "reasoning_content"


class Ending(NamedTuple):
    """What ends an answer before the model does.

    Attributes:
        stops: they count only in the content, so that they break neither a thought nor a call.
        shows_stop: whether the content keeps the one that ends it.
        after_one_call: whether the first call does.
        unshown: special tokens that are let through only because a stop string holds them.
    """

    stops: Sequence[str] = ()
    shows_stop: bool = False
    after_one_call: bool = False
    unshown: Sequence[str] = ()


class GrowingMessage:
    """Line breaks after a marker, and whitespace before one, are the format's own and are left out.

    Attributes:
        calls: the indices of those that are whole.
        is_over: whether it has met its `Ending`. It then takes nothing more.
        stop_string: the one that ended it.
    """

    def __init__(self, ending: Ending, streams_calls: bool = False) -> None:
        self.ending, self._streams_calls = ending, streams_calls
        self._delta: JsonObject = {}
        self._field = CONTENT
        self._space: list[str] = []  # after the text of that field, which a marker may yet take
        self._held = ""  # after that, and a stop string may yet take it
        self._gap = ""  # before a call, for any content that follows it
        self._is_after_marker = self._has_content = False
        self._index = -1  # of the latest call
        self._begun: tuple[str, list[str]] | None = None  # its name and pieces, until it is whole
        self.calls: list[int] = []
        self.is_over = False
        self.stop_string: str | None = None

    def add_text(self, field: str, text: str) -> None:
        if self.is_over:
            return
        self._field = field
        if self._is_after_marker:
            text = text.lstrip("\n")
            self._is_after_marker = not text
        self._held += text
        stops = self.ending.stops if field == CONTENT else ()
        # The one that is completed first, so that it doesn't matter how much has arrived.
        ends = [(self._held.find(stop) + len(stop), -len(stop), stop) for stop in stops]
        if found := [end for end in ends if end[-1] in self._held]:
            end, _, stop = min(found)
            self._show(end if self.ending.shows_stop else end - len(stop))
            self.is_over, self.stop_string = True, stop
        else:
            self._show_all_but_space(_start_of_any(stops, self._held))

    def add_marker(self) -> None:
        """The start or end of a thought."""
        if not self.is_over:
            self._show_all_but_space(len(self._held))
            self._space, self._is_after_marker = [], True

    def begin_call(self, name: str) -> Write:
        """Its closing brace waits for `add_call`, so one that turns out broken is never JSON."""
        if self.is_over or self._begun or not self._streams_calls:
            return discard
        self._show_all_but_space(len(self._held))
        self._open_call(name)
        self._begun = name, (pieces := [])

        def write(piece: str) -> None:
            pieces.append(piece)
            self._add_arguments(piece)

        write("{")
        return write

    def leave_call(self) -> None:
        """One that has begun and isn't whole by now stays unfinished."""
        self._begun = None

    def add_call(self, call: FoundCall) -> None:
        if self.is_over:
            return
        self._show_all_but_space(len(self._held))
        if self._has_content:
            self._gap = self._gap or "".join(self._space)
        self.add_marker()
        if (rest := self._rest_of(call)) is None:
            self._open_call(call.name)
        self._add_arguments(rest or json_of(call.arguments))
        self._begun = None
        self.calls.append(self._index)
        self.is_over = self.ending.after_one_call

    def finish(self) -> None:
        is_only_padding = self.calls and not self._held.strip()
        if not (self.is_over or is_only_padding):
            self._show(len(self._held))

    def take_delta(self) -> JsonObject:
        """What has been found since the last one."""
        delta, self._delta = self._delta, {}
        return delta

    def _open_call(self, name: str) -> None:
        self._index += 1
        function = {"name": name, "arguments": ""}
        entry = {"index": self._index, "id": _new_id(), "type": "function", "function": function}
        self._delta.setdefault("tool_calls", []).append(entry)

    def _add_arguments(self, piece: str) -> None:
        first = {"index": self._index, "function": {"arguments": ""}}
        self._delta.setdefault("tool_calls", [first])[-1]["function"]["arguments"] += piece

    def _rest_of(self, call: FoundCall) -> str | None:
        """What makes the call that has begun into this one, if anything does."""
        if self._begun is None or self._begun[0] != call.name:
            return None
        start, whole = "".join(self._begun[1]), json_of(call.arguments)
        if whole.startswith(start):
            return whole.removeprefix(start)
        with contextlib.suppress(Mismatch):
            if whole_value(start + "}") == call.arguments:  # with a key that was written twice
                return "}"
        return None

    def _show_all_but_space(self, count: int) -> None:
        """Whitespace at the end is set aside, so that a long run of it is looked at only once."""
        if shown := len(self._held[:count].rstrip()):
            self._show(shown)
        self._space.append(self._held[: count - shown])
        self._held = self._held[count - shown :]

    def _show(self, count: int) -> None:
        text = "".join(self._space) + self._held[:count]
        self._space, self._held = [], self._held[count:]
        for special in self.ending.unshown:
            text = text.replace(special, "")
        if text:
            self._delta[self._field] = self._delta.get(self._field, "") + self._gap + text
            self._gap, self._has_content = "", self._has_content or self._field == CONTENT


def _start_of_any(stops: Sequence[str], text: str) -> int:
    """Where the longest end of `text` begins that could become one of `stops`."""
    earliest = max(len(text) - max(map(len, stops), default=0), 0)
    initials = {stop[0] for stop in stops}
    for place in range(earliest, len(text)):
        if text[place] in initials and any(stop.startswith(text[place:]) for stop in stops):
            return place
    return len(text)


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))

"""Reads the answer of a model whose format jspec knows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jspec._internal._types import JsonObject
from jspec.server.parsing.argument_types import typed_arguments
from jspec.server.parsing.calls import CallReader, FoundCall, Syntax
from jspec.server.parsing.cursor import Cursor, Mismatch, Waits
from jspec.server.parsing.message import CONTENT, REASONING, GrowingMessage
from jspec.server.parsing.values import Write, discard
from jspec.text.chat.formats import ThoughtFormat


class Expected(NamedTuple):
    """What the answers to one request may hold.

    Attributes:
        tools: the parameters of each, by name.
        is_thinking: whether the prompt has opened a thought.
        is_continued: whether the answer goes on with a text that the client began.
        start_of_held_call: under a grammar, the text at which that takes over from a thought.
            A call that begins otherwise there was held to no schema, and doesn't count.
    """

    thought: ThoughtFormat | None = None
    syntaxes: Sequence[Syntax] = ()
    tools: Mapping[str, JsonObject] = {}
    is_thinking: bool = False
    is_continued: bool = False
    start_of_held_call: str = ""


class FamilyParser:
    """A call that is cut short or malformed stays text, as the model wrote it.

    Attributes:
        is_in_call: whether the text so far ends inside what may be one.
        is_in_thought: likewise.
    """

    def __init__(self, expected: Expected, message: GrowingMessage) -> None:
        self._expected, self._message, self._cursor = expected, message, Cursor()
        self._anywhere = [syntax for syntax in expected.syntaxes if not syntax.is_first]
        self._openings = [syntax.opening for syntax in self._anywhere]
        self._reading = self._answer()
        self.is_in_call, self.is_in_thought = False, expected.is_thinking

    def feed(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def finish(self, is_cut_short: bool) -> None:
        self._cursor.is_final, self._cursor.is_cut_short = True, is_cut_short
        next(self._reading, None)

    def _answer(self) -> Waits[None]:
        cursor, thought = self._cursor, self._expected.thought
        is_thinking = self._expected.is_thinking
        if thought and not is_thinking:
            is_thinking = bool((yield from cursor.attempt(cursor.expect(thought.opening))))
        if thought and is_thinking:
            self.is_in_thought = True
            yield from self._thought(thought.closing)
            self.is_in_thought = False
        yield from self._first_calls()
        yield from self._content()

    def _thought(self, closing: str) -> Waits[None]:
        cursor, message = self._cursor, self._message
        if not (self._expected.is_thinking and self._expected.is_continued):
            message.add_marker()
        while not (yield from cursor.is_at_end()):
            start = cursor.place
            if text := (yield from cursor.take_some(closing, *self._openings)):
                message.add_text(REASONING, text)
            elif (yield from cursor.takes(closing)):
                return message.add_marker()
            elif not (yield from cursor.attempt(self._calls_in_thought())):
                message.add_text(REASONING, (yield from cursor.expect(*self._openings)))
            elif (yield from cursor.is_before(self._end_of_answer(closing))):
                cursor.place = start
                message.add_marker()
                self.is_in_thought = False
                return (yield from self._content(closing))
            else:  # the model goes on, so they were drafts
                message.add_text(REASONING, cursor.text[start : cursor.place])

    def _calls_in_thought(self) -> Waits[bool]:
        """Matches a run of calls of known tools, which a mere mention of the format isn't."""
        calls: list[FoundCall] = []
        if (yield from self._cursor.sees(self._expected.start_of_held_call)) is not None:
            while (yield from self._calls(self._anywhere, calls.append)):
                yield from self._cursor.skip_space()
        if not any(call.name in self._expected.tools for call in calls):
            raise Mismatch
        return True

    def _end_of_answer(self, closing: str) -> Waits[bool]:
        yield from self._cursor.takes(closing)
        yield from self._cursor.skip_space()
        if not (yield from self._cursor.is_at_end()):
            raise Mismatch
        return True

    def _first_calls(self) -> Waits[None]:
        cursor = self._cursor
        syntaxes = [syntax for syntax in self._expected.syntaxes if syntax.is_first]
        while syntaxes:
            start = cursor.place
            yield from cursor.skip_space()
            if not (yield from self._calls(syntaxes, self._message.add_call)):
                cursor.place = start
                return

    def _content(self, *late_closings: str) -> Waits[None]:
        cursor, message = self._cursor, self._message
        while not (yield from cursor.is_at_end()):
            if text := (yield from cursor.take_some(*late_closings, *self._openings)):
                message.add_text(CONTENT, text)
            elif (yield from cursor.takes(*late_closings)):
                message.add_marker()
            elif not (yield from self._calls(self._anywhere, message.add_call)):
                message.add_text(CONTENT, (yield from cursor.expect(*self._openings)))

    def _calls(self, syntaxes: Sequence[Syntax], add: Callable[[FoundCall], None]) -> Waits[bool]:
        """Whether there are any. The cursor is left after the last one that is whole."""
        cursor, tools = self._cursor, self._expected.tools
        opening = yield from cursor.sees(*(syntax.opening for syntax in syntaxes))
        if opening is None:
            return False
        syntax = next(syntax for syntax in syntaxes if syntax.opening == opening)
        start = end = cursor.place

        def found(call: FoundCall) -> None:
            nonlocal end
            if not syntax.is_marked and call.name not in tools:
                raise Mismatch
            arguments = typed_arguments(call.arguments, tools.get(call.name, {}), are_quoted=True)
            add(FoundCall(call.name, arguments))
            end = cursor.place

        def begin(name: str) -> Write:
            is_followed = name in tools and not self.is_in_thought  # where it may be a draft
            return self._message.begin_call(name) if is_followed else discard

        self.is_in_call = True
        yield from cursor.attempt(syntax.read(CallReader(cursor, tools, found, begin)))
        self._message.leave_call()
        self.is_in_call, cursor.place = False, end
        return end > start

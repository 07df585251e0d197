"""Reads tool calls, in each way that a family's template or model card writes them."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from jspec._internal._types import Json, JsonObject
from jspec.server.parsing.argument_types import argument_names, is_always_text, typed_argument
from jspec.server.parsing.cursor import Cursor, Mismatch, Waits
from jspec.server.parsing.values import (
    QUOTES,
    Write,
    discard,
    inside_quotes,
    json_of,
    read_items,
    read_key,
    read_value,
    whole_value,
)
from jspec.text.chat import formats

_NAME = re.compile(r"[\w.:/-]*")
_KEYWORD = re.compile(r"[\w.-]*")
_TAG_KEY = re.compile(r"[^<>\n]*")
_ARGUMENTS_KEYS = {"arguments", "parameters"}
_CALL_KEYS = {"name", "type", "id", *_ARGUMENTS_KEYS}
_VALUE_ENDS = "\n</parameter>", "</parameter>", "\n<parameter=", "<parameter="  # or maybe not


class FoundCall(NamedTuple):
    name: str
    arguments: JsonObject


def call_in(value: Json) -> FoundCall:
    """From the JSON object that describes it. Raises a `Mismatch` if a part would be lost."""
    if isinstance(value, dict) and value.keys() - {"type", "id"} == {"function"}:
        value = value["function"]
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise Mismatch
    if value.keys() - _CALL_KEYS or value.keys() >= _ARGUMENTS_KEYS:
        raise Mismatch
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):  # encoded twice, as in OpenAI's protocol
        arguments = whole_value(arguments.strip() or "{}")
    if not isinstance(arguments, dict | None):
        raise Mismatch
    return FoundCall(value["name"], arguments or {})


def _apart(key: str, text: str, missing: Collection[str]) -> list[tuple[str, str]]:
    """A value that wasn't closed has swallowed the next arguments, which the call then lacks."""
    if not missing or "<parameter=" not in text:
        return [(key, text)]
    names = "|".join(map(re.escape, missing))
    parts = [key, *re.split(rf"(?:^|\n|</parameter>)<parameter=({names})>\n?", text)]
    if any("</parameter>" in part for part in parts):  # tags that are closed in it are quoted
        return [(key, text)]
    return list(zip(parts[::2], parts[1::2], strict=True))


def _keyword(cursor: Cursor) -> Waits[str]:
    key = yield from cursor.take_run(_KEYWORD)
    yield from cursor.expect("=")
    return key


class CallReader:
    """Each public method reads one syntax, from its opening, and reports each call at its end."""

    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, JsonObject],
        found: Callable[[FoundCall], None],
        begin: Callable[[str], Write],
    ) -> None:
        """`tools` are the parameters of each, by name.

        `begin` is given a name once its arguments open. What it returns is given as much of their
        JSON as is certain, without the outer braces.
        """
        self._cursor, self._tools, self._found, self._begin = cursor, tools, found, begin

    def tool_call_tags(self) -> Waits[None]:
        """`<tool_call>` around JSON, or around `<function=...>` and its `<parameter=...>`s."""
        cursor = self._cursor
        yield from cursor.expect("<tool_call>")
        yield from cursor.skip_space()
        calls: list[FoundCall] = []
        while opening := (yield from cursor.sees("<function=", "{", "[")):
            if opening == "<function=":
                calls.append((yield from self._function_tags()))
            elif opening == "{":
                calls.append((yield from self._json_call()))
            else:
                calls += map(call_in, (yield from read_value(cursor)))
            yield from cursor.skip_space()
            yield from cursor.takes(",")
            yield from cursor.skip_space()
        yield from self._closing("</tool_call>")
        for call in calls:
            self._found(call)

    def bare_function_tags(self) -> Waits[None]:
        """Qwen3-Coder often leaves out the `<tool_call>` before them."""
        call = yield from self._function_tags()
        yield from self._cursor.attempt(self._cursor.expect("</tool_call>"))
        self._found(call)

    def gemma(self) -> Waits[None]:
        """`<|tool_call>call:name{...}<tool_call|>`"""
        yield from self._cursor.expect("<|tool_call>")
        yield from self._cursor.expect("call:")
        call = yield from self._call_of((yield from self._name()))
        yield from self._closing("<tool_call|>")
        self._found(call)

    def mistral(self) -> Waits[None]:
        """`[TOOL_CALLS]` and then a JSON list, or `name[ARGS]{...}`."""
        cursor = self._cursor
        yield from cursor.expect("[TOOL_CALLS]")
        yield from cursor.skip_space()
        if (yield from cursor.sees("[", "{")):
            return (yield from self.json_calls())
        name = yield from self._name()
        if (yield from cursor.takes("[CALL_ID]")):
            yield from self._name()
        yield from cursor.takes("[ARGS]")
        self._found((yield from self._call_of(name)))

    def granite(self) -> Waits[None]:
        yield from self._cursor.expect("<|tool_call|>", "<tool_call>")
        yield from self.json_calls()

    def llama(self) -> Waits[None]:
        """JSON, `[name(key=value), ...]`, or a built-in tool's `name.call(key=value)`."""
        cursor = self._cursor
        yield from cursor.takes("<|python_tag|>")
        is_list = yield from cursor.attempt(cursor.expect("["))
        yield from cursor.skip_space()
        is_json = yield from cursor.sees("{")
        yield from self._series(self._json_call if is_json else self._python_call, bool(is_list))

    def llama_function_tags(self) -> Waits[None]:
        """`<function=name>{...}</function>`"""
        yield from self._cursor.expect("<function=")
        name = yield from self._name()
        yield from self._cursor.expect(">")
        call = yield from self._call_of(name)
        yield from self._closing("</function>")
        self._found(call)

    def json_calls(self) -> Waits[None]:
        is_list = yield from self._cursor.attempt(self._cursor.expect("["))
        yield from self._series(self._json_call, bool(is_list))

    def _series(self, read_call: Callable[[], Waits[FoundCall]], is_list: bool) -> Waits[None]:
        """Calls with a comma, a semicolon or only whitespace between them."""
        cursor = self._cursor
        while True:
            call = yield from read_call()
            is_closed = is_list and (yield from cursor.attempt(cursor.expect("]")))
            if not is_closed:
                yield from cursor.attempt(cursor.expect(",", ";"))
            self._found(call)
            if is_closed:
                return

    def _json_call(self) -> Waits[FoundCall]:
        cursor = self._cursor
        members: JsonObject = {}

        def member() -> Waits[None]:
            key, name = (yield from read_key(cursor)), members.get("name")
            yield from cursor.skip_space()
            if key in _ARGUMENTS_KEYS and isinstance(name, str) and (yield from cursor.sees("{")):
                members[key] = (yield from self._call_of(name)).arguments
            else:
                members[key] = yield from read_value(cursor, 1)

        yield from cursor.expect("{")
        yield from read_items(cursor, "}", member)
        return call_in(members)

    def _python_call(self) -> Waits[FoundCall]:
        name = yield from self._name()
        name = name if name in self._tools else name.removesuffix(".call")
        return (yield from self._call_of(name, "()", _keyword))

    def _call_of(
        self, name: str, brackets: str = "{}", read_key: Callable[[Cursor], Waits[str]] = read_key
    ) -> Waits[FoundCall]:
        """Reads its arguments."""
        cursor, parameters = self._cursor, self._tools.get(name, {})
        yield from cursor.expect(brackets[0])
        write = self._begin(name)

        def argument() -> Waits[tuple[str, Json]]:
            key = yield from read_key(cursor)
            write(f"{json_of(key)}: ")
            yield from cursor.skip_space()
            if not (yield from cursor.sees(*QUOTES)) or is_always_text(key, parameters, True):
                return key, (yield from read_value(cursor, 1, write))
            text = yield from read_value(cursor)
            write(json_of(typed_argument(text, key, parameters, is_quoted=True)))
            return key, text

        return FoundCall(name, dict((yield from read_items(cursor, brackets[1], argument, write))))

    def _function_tags(self, is_quoted: bool = False) -> Waits[FoundCall]:
        """`is_quoted` says that they are inside another call's argument."""
        cursor = self._cursor
        yield from cursor.expect("<function=")
        name = yield from self._name()
        yield from cursor.expect(">")
        parameters, write = self._tools.get(name, {}), discard if is_quoted else self._begin(name)
        written: list[tuple[str, str]] = []
        while (yield from cursor.expect("<parameter=", "</function>")) != "</function>":
            key = yield from cursor.take_run(_TAG_KEY)
            yield from cursor.expect(">")
            if write is not discard and key in dict(written):
                write = discard
            write(f"{', ' if written else ''}{json_of(key)}: ")
            start = ""
            if write is not discard and is_always_text(key, parameters, is_quoted=False):
                start = yield from self._start_of_tag_value(write)
            written.append((key, text := (yield from self._tag_value(is_quoted))))
            if "<parameter=" in text:  # only the call's end tells whether that opens an argument
                write = discard
            write(json_of(typed_argument(text, key, parameters)).removeprefix(start))
        missing = argument_names(parameters) - dict(written).keys()
        pairs = [pair for key, text in written for pair in _apart(key, text, missing)]
        if len(set(pairs)) > len(dict(pairs)):  # one key with two values
            raise Mismatch
        return FoundCall(name, {key: typed_argument(text, key, parameters) for key, text in pairs})

    def _start_of_tag_value(self, write: Write) -> Waits[str]:
        """Writes the JSON of what is sure to be part of it, and returns that. It doesn't move."""
        cursor = self._cursor
        start, pieces = cursor.place, ['"']
        write('"')
        yield from cursor.takes("\n")
        while text := (yield from cursor.take_some(*_VALUE_ENDS)):
            pieces.append(inside_quotes(text))
            write(pieces[-1])
        cursor.place = start
        return "".join(pieces)

    def _tag_value(self, is_quoted: bool) -> Waits[str]:
        """Nothing in it is escaped, so it ends as a template ends one, or else where it can."""
        cursor = self._cursor
        if not is_quoted:
            text = yield from cursor.attempt(self._value_up_to_closing(is_exact=True))
            if text is not None:
                return text
            if cursor.is_cut_short:  # its real end may have been yet to come
                raise Mismatch
        return (yield from self._value_up_to_closing(is_exact=False, is_quoted=is_quoted))

    def _value_up_to_closing(self, is_exact: bool, is_quoted: bool = False) -> Waits[str]:
        """Up to the `</parameter>` that the call goes on from."""
        cursor = self._cursor
        start = cursor.place
        markers = ["</parameter>"] if is_quoted else ["</parameter>", "<function="]
        while True:
            marker = yield from cursor.skip_to(*markers)
            end = cursor.place
            if marker == "<function=" and (yield from cursor.attempt(self._function_tags(True))):
                continue
            cursor.place += len(marker)
            if marker != "</parameter>":
                continue
            # Where tags have lines of their own, one in the middle of a line is part of the value.
            is_inline = cursor.text[end - 1] != "\n" and not (yield from cursor.sees("\n"))
            if is_exact and is_inline and cursor.text[start] == "\n":
                continue
            if (yield from cursor.is_before(self._after_tag_value(is_exact))):
                return cursor.text[start:end].removeprefix("\n").removesuffix("\n")

    def _after_tag_value(self, is_exact: bool) -> Waits[bool]:
        cursor = self._cursor
        if (yield from cursor.expect("<parameter=", "</function>")) == "</function>" and is_exact:
            yield from cursor.skip_space()
            if not (yield from cursor.sees("<function=", "<tool_call>")):
                yield from self._closing("</tool_call>")
        return True

    def _name(self) -> Waits[str]:
        yield from self._cursor.skip_space()
        if not (name := (yield from self._cursor.take_run(_NAME))):
            raise Mismatch
        return name

    def _closing(self, marker: str) -> Waits[None]:
        """A model that ends its answer may leave it out."""
        yield from self._cursor.skip_space()
        if not (yield from self._cursor.is_at_end()) or self._cursor.is_cut_short:
            yield from self._cursor.expect(marker)


class Syntax(NamedTuple):
    """One way to write calls.

    Attributes:
        is_marked: whether `opening` is for nothing else. If not, the tool has to be a known one.
        is_first: whether it counts only at the start of an answer.
    """

    opening: str
    read: Callable[[CallReader], Waits[None]]
    is_marked: bool = True
    is_first: bool = False


_TOOL_CALL_TAGS = Syntax("<tool_call>", CallReader.tool_call_tags)
_MISTRAL = Syntax("[TOOL_CALLS]", CallReader.mistral)

# A grammar holds a family to its first, and to one more for each of its `other_openings`.
SYNTAXES: dict[formats.CallFormat, list[Syntax]] = {
    formats.HERMES: [_TOOL_CALL_TAGS],
    formats.XML: [
        _TOOL_CALL_TAGS,
        Syntax("<function=", CallReader.bare_function_tags, is_marked=False),
    ],
    formats.GEMMA4: [Syntax("<|tool_call>", CallReader.gemma)],
    formats.MISTRAL: [_MISTRAL],
    formats.MISTRAL_LIST: [_MISTRAL],
    formats.GRANITE: [
        Syntax("<|tool_call|>", CallReader.granite),
        Syntax("<tool_call>", CallReader.granite),
    ],
    formats.LLAMA: [
        Syntax("{", CallReader.llama, is_marked=False, is_first=True),
        Syntax("[", CallReader.llama, is_marked=False, is_first=True),
        Syntax("<|python_tag|>", CallReader.llama, is_marked=False),
        Syntax("<function=", CallReader.llama_function_tags, is_marked=False),
    ],
}

# Those that may be special tokens, which must reach the reader, and those that end a call.
INNER_MARKERS = "[ARGS]", "[CALL_ID]", '<|"|>'
CLOSINGS = "</tool_call>", "<tool_call|>", "</function>"

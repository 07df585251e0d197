"""A request for a response, and the chat that it stands for."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from jspec._internal._types import Json, JsonObject
from jspec.server import bodies, limits
from jspec.server.bodies import Body, Count, Unused

_STORED = ("previous_response_id", "conversation", "prompt")
_MOST_METADATA = 16  # pairs, as in OpenAI's protocol


class ItemText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    # Clients send earlier output back with these.
    annotations: Unused = None
    logprobs: Unused = None
    parsed: Unused = None
    prompt_cache_breakpoint: Unused = None


Texts = Annotated[list[ItemText], Field(fail_fast=True)]


class InputItem(Body):
    id: Unused = None
    status: Unused = None


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Texts
    phase: Unused = None


class ReasoningItem(InputItem):
    type: Literal["reasoning"]
    content: Texts = Field([])
    summary: Texts = Field([])
    encrypted_content: Unused = None  # which only the server that wrote it can read


class CallItem(InputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Unused = None


class CallOutputItem(InputItem):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Texts


def _typed(item: Json) -> Json:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    pydantic.BeforeValidator(_typed),
]


class FunctionTool(bodies.Function):
    type: Literal["function"]
    defer_loading: Literal[False] = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: Json) -> Json:
        if isinstance(given, dict) and (kind := given.get("type", "function")) != "function":
            raise ValueError(f"this server has no tools of the type {kind!r:.60}, only functions")
        return given

    def for_chat(self) -> bodies.Tool:
        names = self.model_fields_set & bodies.Function.model_fields.keys()
        function = bodies.Function.model_construct(**{name: getattr(self, name) for name in names})
        return bodies.Tool.model_construct(function=function)


class ChosenFunction(bodies.FunctionName):
    type: Literal["function"]


class TextFormat(bodies.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @pydantic.model_validator(mode="after")
    def _heeds_its_schema(self) -> Self:
        if self.definition and self.type != "json_schema":
            raise ValueError('a schema needs the type "json_schema"')
        return self

    def for_chat(self) -> bodies.ResponseFormat:
        schema = self if self.type == "json_schema" else None
        return bodies.ResponseFormat.model_construct(type=self.type, json_schema=schema)


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: str | None = None
    summary: Unused = None  # the thought comes whole
    generate_summary: Unused = None


class ResponseBody(bodies.SamplingFields):
    input: str | Annotated[list[Item], Field(max_length=limits.MOST_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[FunctionTool] = Field([], max_length=limits.MOST_TOOLS, fail_fast=True)
    tool_choice: ChosenFunction | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject = Field({})

    # Clients send these with the value at which they do nothing.
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    max_tool_calls: Unused = None  # of hosted tools
    client_metadata: Unused = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _needs_no_store(cls, given: Json) -> Json:
        if isinstance(given, dict) and (name := next(filter(given.get, _STORED), None)):
            raise ValueError(f"this server stores nothing, so in place of {name} send all as input")
        return given

    @property
    def echoed_metadata(self) -> dict[str, str]:
        """What the protocol allows of it. The rest could be slow to write out, or infinite."""
        pairs = self.metadata.items() if isinstance(self.metadata, dict) else ()
        first = itertools.islice(pairs, _MOST_METADATA)
        return {key: value for key, value in first if isinstance(value, str)}

    def as_chat(self) -> bodies.ChatBody:
        choice: Json = self.tool_choice
        if isinstance(choice, ChosenFunction):
            choice = bodies.NamedTool.model_construct(type="function", function=choice)
        return bodies.ChatBody.model_construct(
            **{name: getattr(self, name) for name in bodies.SamplingFields.model_fields},
            messages=list(self._messages()),
            max_tokens=self.max_output_tokens,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.for_chat(),
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            return_routed_experts=False,
        )

    def _messages(self) -> Iterator[bodies.Message]:
        """The items of one answer, its thought and text and calls, make one message."""
        if self.instructions:
            yield bodies.Message(role="system", content=self.instructions)
        given, answer = self.input, None
        for item in [MessageItem(role="user", content=given)] if isinstance(given, str) else given:
            if isinstance(item, CallOutputItem):
                answer, text = None, _text_of(item.output)
                yield bodies.Message(role="tool", content=text, tool_call_id=item.call_id)
            elif isinstance(item, MessageItem) and item.role != "assistant":
                answer = None
                yield bodies.Message(role=item.role, content=_text_of(item.content))
            elif not isinstance(item, ReasoningItem) or item.content or item.summary:
                if answer is None or not _belongs_to(answer, item):
                    yield (answer := bodies.Message(role="assistant", content=""))
                _add_to(answer, item)


def _belongs_to(answer: bodies.Message, item: InputItem) -> bool:
    """A thought begins an answer. Text may also follow its calls, but no other text."""
    if isinstance(item, MessageItem):
        return bool(answer.tool_calls) or not answer.content
    return isinstance(item, CallItem)


def _add_to(answer: bodies.Message, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, ReasoningItem):
        answer.reasoning_content = _text_of(item.content or item.summary)
    elif isinstance(item, MessageItem):
        answer.content = answer.text + _text_of(item.content)
    else:
        function = bodies.FunctionCall(name=item.name, arguments=item.arguments)
        answer.tool_calls.append(bodies.ToolCall(id=item.call_id, function=function))


def _text_of(content: str | list[ItemText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)

"""From a request's messages and tools to the text that the model reads."""

import inspect

from jspec._internal._types import HfTokenizer, JsonObject
from jspec.server.bodies import ChatFields, Message, Tool
from jspec.server.errors import ApiError
from jspec.text import chat
from jspec.text.chat.formats import AnswerFormat
from jspec.text.chat.template import source_of


class ChatTemplate:
    """The template by which a server writes every chat.

    Attributes:
        form: how the model writes its answers.
        source: its text.
    """

    def __init__(self, tokenizer: HfTokenizer, defaults: JsonObject) -> None:
        """`defaults` are the server's own `chat_template_kwargs`."""
        self._tokenizer, self._defaults = tokenizer, chat.checked_template_kwargs(defaults)
        self.source = source_of(tokenizer, defaults)
        self.form = AnswerFormat.of(self.source)

    def render(self, body: ChatFields) -> str:
        if not self.source:
            message = "this model has no chat template: use /v1/completions, or serve it with one"
            raise ApiError(400, message, "messages")
        if not body.messages:
            raise ApiError(400, "a chat needs at least one message", "messages")
        options = self._defaults | self._variables(body)
        options["continue_final_message"] = body.continue_final_message
        if body.add_generation_prompt is not None:
            options["add_generation_prompt"] = body.add_generation_prompt
        if body.tools:
            options["tools"] = [_tool(tool) for tool in body.tools]
        if body.documents:
            options["documents"] = body.documents
        messages = [_message(message) for message in body.messages]
        return chat.render(self._tokenizer, messages, options)

    def _variables(self, body: ChatFields) -> JsonObject:
        """A client sets the template's variables, and none of transformers' own arguments."""
        variables = dict(body.chat_template_kwargs)
        arguments = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        if refused := (arguments - {"documents"}) & variables.keys():
            message = f"chat_template_kwargs can't set {min(refused)}"
            raise ApiError(400, message, "chat_template_kwargs")
        if body.reasoning_effort is None:
            return variables
        if "reasoning_effort" in self.source:
            return variables | {"reasoning_effort": body.reasoning_effort}
        if body.reasoning_effort == "none" and "enable_thinking" in self.source:
            return variables | {"enable_thinking": False}
        if body.reasoning_effort == "none" and self.form.thought is None:
            return variables
        message = (
            f"this model's chat template has no reasoning_effort {body.reasoning_effort!r:.40}"
        )
        raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")


def _message(message: Message) -> JsonObject:
    fields = message.model_dump(exclude_none=True)
    if isinstance(message.content, list):
        fields["content"] = [part.model_dump() for part in message.parts_on_lines]
    return fields


def _tool(tool: Tool) -> JsonObject:
    function = tool.function.model_dump(exclude_unset=True, by_alias=True)
    return {"type": tool.type, "function": function}

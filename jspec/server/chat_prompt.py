"""From a request's messages and tools to the text that the model reads."""

import inspect
import json

from jspec._types import HfTokenizer, JsonObject
from jspec.server.bodies import Chatting, Message
from jspec.server.errors import ApiError
from jspec.server.formats import AnswerFormat
from jspec.text import chat


class ChatTemplate:
    """
    Attributes:
        form: how the model writes its answers.
    """

    def __init__(self, tokenizer: HfTokenizer, defaults: JsonObject) -> None:
        """`defaults` are the server's own `chat_template_kwargs`."""
        self._tokenizer, self._defaults = tokenizer, chat.checked_template_kwargs(defaults)
        own = defaults.get("chat_template") or getattr(tokenizer, "chat_template", None) or ""
        self._source = "".join(own.values()) if isinstance(own, dict) else own
        self.form = AnswerFormat.of(self._source)

    def render(self, body: Chatting) -> str:
        if not self._source:
            message = "this model has no chat template: use /v1/completions, or serve it with one"
            raise ApiError(400, message, "messages")
        if not body.messages:
            raise ApiError(400, "a chat needs at least one message", "messages")
        options = self._defaults | self._variables(body)
        options["continue_final_message"] = body.continue_final_message
        if body.add_generation_prompt is not None:
            options["add_generation_prompt"] = body.add_generation_prompt
        if body.tools:
            options["tools"] = tools_of(body)
        messages = [self._message(message) for message in body.messages]
        return chat.render(self._tokenizer, messages, options, strict=True)

    def _variables(self, body: Chatting) -> JsonObject:
        """A client sets the template's variables, and none of transformers' own arguments."""
        variables = dict(body.chat_template_kwargs)
        arguments = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        if refused := (arguments - {"documents"}) & variables.keys():
            message = f"chat_template_kwargs can't set {min(refused)}"
            raise ApiError(400, message, "chat_template_kwargs")
        if body.reasoning_effort is None:
            return variables
        if "reasoning_effort" in self._source:
            return variables | {"reasoning_effort": body.reasoning_effort}
        if body.reasoning_effort == "none" and "enable_thinking" in self._source:
            return variables | {"enable_thinking": False}
        message = (
            f"this model's chat template has no reasoning_effort {body.reasoning_effort!r:.40}"
        )
        raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")

    def _message(self, message: Message) -> JsonObject:
        fields = message.model_dump(exclude_none=True, exclude={"reasoning"})
        fields["role"] = "system" if message.role == "developer" else message.role
        if message.reasoning and not message.reasoning_content:
            fields["reasoning_content"] = message.reasoning
        if isinstance(message.content, list):
            fields["content"] = message.text
        for call in fields["tool_calls"]:
            call["function"]["arguments"] = call["function"]["arguments"] or {}
        spelling = self.form.calls and self.form.calls.spelling
        if fields["tool_calls"] and spelling and "tool_calls" not in self._source:
            # SmolLM3's template expects earlier calls in the content, as the model wrote them.
            functions = [call["function"] for call in fields.pop("tool_calls")]
            written = [
                spelling.of(one["name"], json.dumps(one["arguments"], ensure_ascii=False))
                for one in functions
            ]
            fields["content"] = "\n".join(filter(None, [fields.get("content"), *written]))
        if not fields.get("tool_calls"):
            fields.pop("tool_calls", None)
        return fields


def tools_of(body: Chatting) -> list[JsonObject]:
    """As chat templates take them."""
    return [tool.model_dump(exclude_unset=True) for tool in body.tools]

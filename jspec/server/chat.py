"""`/v1/chat/completions`."""

import dataclasses

from jspec._types import JsonObject
from jspec.server import formats
from jspec.server.answer_grammar import answer_grammar
from jspec.server.bodies import ChatBody, Function, NamedTool
from jspec.server.chat_prompt import ChatTemplate
from jspec.server.errors import ApiError
from jspec.server.formats import AnswerFormat
from jspec.server.logprobs import LogprobWriter
from jspec.server.message_parser import MessageParser, Reading
from jspec.server.reply import Reply
from jspec.server.served import ServedModel
from jspec.server.settings import constraint_of, settings_of
from jspec.text.results import Delta


class ChatReply(Reply):
    body: ChatBody

    def __init__(self, served: ServedModel, template: ChatTemplate, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(served, body, "chatcmpl", kind)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._template, self._constraint = template, constraint_of(body)
        self._functions = _callable_functions(body)
        self._must_call = body.tool_choice not in ("none", "auto")
        self._parsers: list[MessageParser] = []
        self._writer = LogprobWriter(served, body)
        self._begun: set[int] = set()

    @property
    def has_grammar(self) -> bool:
        is_strict = any(function.strict for function in self._functions)
        return bool(self._constraint) or self._must_call or is_strict

    def _submit_all(self) -> None:
        served, body = self._served, self.body
        text = self._template.render(body)
        prompt = served.encode(text, add_special_tokens=False)
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        budget = served.budget_after(prompt, most)

        form, is_thinking = self._thought_state(text, self._answer_form())
        reading = self._reading(text, form, is_thinking)
        self._parsers = [MessageParser(reading) for _ in range(body.n)]
        settings = settings_of(body, served, is_chat=True, has_grammar=self.has_grammar)
        settings["top_logprobs"] = body.top_logprobs
        if reading.template:
            settings["skip_special_tokens"] = False  # its markers may be special tokens
        if self.has_grammar:
            settings["json_schema"] = answer_grammar(
                form,
                is_thinking=is_thinking,
                constraint=self._constraint,
                functions=self._functions,
                must_call=self._must_call,
                may_call_several=body.parallel_tool_calls and isinstance(body.tool_choice, str),
            )
        if body.logprobs:
            served.prepare_vocabulary()
        if body.return_token_ids:
            self._first_only["prompt_token_ids"] = prompt.tolist()
        self._submit(prompt, budget, settings)

    def _reading(self, prompt: str, form: AnswerFormat, is_thinking: bool) -> Reading:
        is_continued = self.body.continue_final_message
        if own := self._own_response_template():
            return Reading(own, prompt, self._functions, None, is_continued)
        prefix = form.thought.opening if form.thought and is_thinking else ""
        return Reading(form.response_template(), prefix, self._functions, form.calls, is_continued)

    def _answer_form(self) -> AnswerFormat:
        calls = self._template.form.calls if self._functions else None
        if self._functions and self.has_grammar and not (calls and calls.spelling):
            if not (self._must_call or self._constraint):
                message = 'with this model, strict tools need a tool_choice other than "auto"'
                raise ApiError(400, message, "tools", "unsupported_parameter")
            calls = formats.HERMES
        if self._functions and not (calls or self._own_response_template()):
            message = (
                "jspec doesn't know how this model writes tool calls: give its tokenizer a "
                'response_template, or set tool_choice to "required"'
            )
            raise ApiError(400, message, "tools", "unsupported_parameter")
        return AnswerFormat(self._template.form.thought, calls)

    def _own_response_template(self) -> JsonObject | None:
        """The tokenizer's response template, unless the request changes the answer's format."""
        is_usual = not self.has_grammar and self.body.tool_choice == "auto"
        return getattr(self._served.tokenizer, "response_template", None) if is_usual else None

    def _thought_state(self, prompt: str, form: AnswerFormat) -> tuple[AnswerFormat, bool]:
        """The form, with no thought if it is too late for one, and whether one is open already.

        Only the prompt's end and an answer that is continued count, since users may write anything.
        """
        if form.thought is None:
            return form, False
        opening, closing = form.thought
        if self.body.continue_final_message:
            begun = self.body.messages[-1].text.lstrip()
            is_open = begun.startswith(opening) and closing not in begun
            is_over = bool(begun) and not is_open
        else:
            is_open, is_over = (prompt.rstrip().endswith(marker) for marker in form.thought)
        return dataclasses.replace(form, thought=None) if is_over else form, is_open

    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        body, parser = self.body, self._parsers[index]
        parser.feed(text)
        if delta.finish_reason:
            parser.finish(is_cut_short=delta.finish_reason in ("length", "context"))
        message = parser.take_delta()
        if "reasoning_content" in message:  # clients know it by one name or the other
            message["reasoning"] = message["reasoning_content"]
        if calls := message.pop("tool_calls", None):
            calls = [call for call in calls if body.parallel_tool_calls or call["index"] == 0]
            if not body.stream:
                calls = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message |= {"tool_calls": calls} if calls else {}
        if index not in self._begun:
            self._begun.add(index)
            is_only_calls = parser.calls and not body.stream
            message = {"role": "assistant", "content": None if is_only_calls else ""} | message

        addition: JsonObject = {"delta" if body.stream else "message": message}
        if body.logprobs:
            logprobs = delta.token_ids, delta.logprobs, delta.top_logprobs
            addition["logprobs"] = self._writer.for_chat(*logprobs)
        if parser.calls and delta.finish_reason in ("eos", "stop"):
            addition["finish_reason"] = "tool_calls"
        return addition


def _callable_functions(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "two tools have the same name", "tools")
    if isinstance(choice, NamedTool):
        functions = [one for one in functions if one.name == choice.function.name]
    if choice not in ("none", "auto") and not functions:
        raise ApiError(400, "tool_choice asks for a tool that is not among tools", "tool_choice")
    return [] if choice == "none" else functions

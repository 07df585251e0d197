"""`/v1/chat/completions`."""

from jspec._internal._types import JsonObject
from jspec.server.answer_grammar import answer_grammar
from jspec.server.answer_reading import AnswerReading
from jspec.server.bodies import ChatBody, Function, NamedTool
from jspec.server.errors import ApiError
from jspec.server.logprobs import chat_logprobs, prompt_logprobs
from jspec.server.parsing.calls import SYNTAXES, Syntax
from jspec.server.parsing.families import Expected
from jspec.server.parsing.reader import AnswerReader
from jspec.server.parsing.response_template import describes
from jspec.server.reply import Reply
from jspec.server.served import ServedModel
from jspec.server.settings import constraint_of, settings_of
from jspec.text.chat.formats import HERMES, AnswerFormat, CallFormat, ThoughtFormat
from jspec.text.results import Delta


class ChatReply(Reply):
    body: ChatBody

    def __init__(self, served: ServedModel, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(served, body, "chatcmpl", kind)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._template, self._constraint = served.template, constraint_of(body)
        self._functions = _callable_functions(body)
        self._must_call = body.tool_choice not in ("none", "auto")
        self._readers: list[AnswerReader] = []  # none if all of an answer is content
        self._begun: set[int] = set()

    @property
    def has_grammar(self) -> bool:
        is_strict = any(function.strict for function in self._functions)
        return bool(self._constraint) or self._must_call or is_strict

    @property
    def _top_logprobs(self) -> int:
        return self.body.top_logprobs

    @property
    def _thought_tokens(self) -> int:
        return sum(reader.thought_tokens for reader in self._readers)

    def _submit_all(self) -> None:
        served, body = self._served, self.body
        text = self._template.render(body)
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        whole = served.encode(text, body.add_special_tokens)
        prompt = served.truncated(whole, body, most)
        if len(prompt) < len(whole) and body.truncation_side == "right":
            text = served.text_of(prompt.tolist(), skips_special=False)
        budget = served.budget_after(prompt, most)

        settings = settings_of(body, served, is_chat=True, has_grammar=self.has_grammar)
        settings["top_logprobs"] = body.top_logprobs
        own_template = self._own_response_template()
        thought, is_thinking = self._thought_state(text)
        calls = None if own_template else self._call_format()
        if thought or calls or own_template:
            tools = {function.name: function.parameters or {} for function in self._functions}
            syntaxes = self._syntaxes(calls) if calls else []
            held = calls.up_to_name if calls and self.has_grammar else ""
            is_continued = body.continue_final_message
            expected = Expected(thought, syntaxes, tools, is_thinking, is_continued, held)
            reading = AnswerReading(
                served, body, (text, prompt), settings["eos_ids"], expected, own_template
            )
            self._readers = [reading.new_reader(body.stream) for _ in range(body.n)]
            settings |= reading.settings
        if self.has_grammar:
            settings["grammar"] = answer_grammar(
                AnswerFormat(thought, calls),
                is_thinking=is_thinking,
                constraint=self._constraint,
                functions=self._functions,
                must_call=self._must_call,
                may_call_several=body.parallel_tool_calls and isinstance(body.tool_choice, str),
            )
        if body.return_token_ids:
            self._first_only["prompt_token_ids"] = prompt.tolist()
        self._submit([prompt], [budget], settings)

    def _own_response_template(self) -> JsonObject | None:
        """The tokenizer's, unless the request changes the format or jspec knows the family's."""
        own = getattr(self._served.tokenizer, "response_template", None)
        if not own or self.has_grammar or self.body.tool_choice != "auto":
            return None
        known = self._template.form.calls
        return None if known and describes(own, known) else own

    def _call_format(self) -> CallFormat | None:
        if not self._functions:
            return None
        if known := self._template.form.calls:
            return known
        if self._must_call or self._constraint:  # a grammar makes it write any format
            return HERMES
        message = (
            "jspec doesn't know how this model writes tool calls: set tool_choice to "
            '"required", or give its tokenizer a response_template and leave out strict'
        )
        raise ApiError(400, message, "tools", "unsupported_parameter")

    def _syntaxes(self, calls: CallFormat) -> list[Syntax]:
        """Under a grammar, only what that has held to its schema counts as a call."""
        if not self.has_grammar:
            return SYNTAXES[calls]
        held = SYNTAXES[calls][: 1 + len(calls.other_openings)]
        is_calls_or_content = bool(self._constraint) and not self._must_call
        return [one._replace(is_first=True) for one in held] if is_calls_or_content else held

    def _thought_state(self, prompt: str) -> tuple[ThoughtFormat | None, bool]:
        """The format of a thought, unless it is too late for one, and whether one is open already.

        Only the prompt's end and an answer that is continued count, since users may write anything.
        """
        if (thought := self._template.form.thought) is None:
            return None, False
        is_continued = self.body.continue_final_message
        if begun := is_continued and self.body.messages[-1].text.lstrip():
            is_open = begun.startswith(thought.opening) and thought.closing not in begun
            return thought if is_open else None, is_open
        ending = prompt.rstrip()
        return None if ending.endswith(thought.closing) else thought, ending.endswith(
            thought.opening
        )

    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        body = self.body
        addition: JsonObject = {}
        if self._readers:
            message, addition = self._read(self._readers[index], delta)
        else:
            message = {"content": text} if text else {}
        if not self._begun and body.prompt_logprobs is not None:
            entries = prompt_logprobs(self._served, self._prompt_scores[0], body.prompt_logprobs)
            self._first_only["prompt_logprobs"] = entries
        if index not in self._begun:
            self._begun.add(index)
            is_only_calls = "tool_calls" in message and not body.stream
            message = {"role": "assistant", "content": None if is_only_calls else ""} | message
        if body.logprobs:
            addition["logprobs"] = chat_logprobs(self._served, body, delta)
        return addition | {"delta" if body.stream else "message": message}

    def _read(self, reader: AnswerReader, delta: Delta) -> tuple[JsonObject, JsonObject]:
        """What `delta` adds to the message, and what the reader knows better about its ending."""
        for token in delta.token_ids:
            reader.add(token)
        ending: JsonObject = {}
        if delta.finish_reason:
            is_cut_short = delta.finish_reason in ("length", "context", "cancelled")
            reader.finish(is_cut_short)
            if stop := reader.message.stop_string:
                ending = {"finish_reason": "stop", "stop_reason": stop}
            if reader.message.calls and (reader.message.is_over or not is_cut_short):
                ending["finish_reason"] = "tool_calls"
        message = reader.message.take_delta()
        if not self.body.include_reasoning:
            message.pop("reasoning_content", None)
        if "reasoning_content" in message:  # clients know it by one name or the other
            message["reasoning"] = message["reasoning_content"]
        return message, ending

    def _whole(self, choices: list[JsonObject]) -> JsonObject:
        for choice in choices:
            for call in choice["message"].get("tool_calls", ()):
                del call["index"]
        return super()._whole(choices)

    def _usage(self, is_final: bool) -> JsonObject:
        usage = super()._usage(is_final)
        if self._template.form.thought:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._thought_tokens}
        return usage


def _callable_functions(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "two tools have the same name", "tools")
    if isinstance(choice, NamedTool):
        functions = [one for one in functions if one.name == choice.function.name]
    if choice not in ("none", "auto") and not functions:
        raise ApiError(400, "tool_choice asks for a tool that is not among tools", "tool_choice")
    return [] if choice == "none" else functions

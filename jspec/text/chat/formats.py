"""How each family of models writes its thoughts and its tool calls.

Fine-tunes borrow formats across architectures, so the chat template tells which one a model has.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    """The markers around a thought, and the line break that pads them, if the family has one.

    Attributes:
        outlasts_its_turn: whether the model is meant to read it after the user has spoken again.
    """

    opening: str
    closing: str
    padding: str
    outlasts_its_turn: bool = False

    def spelled(self, thought: str) -> str:
        return self.padding.join([self.opening, thought, self.closing])


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """A family's calls, with their arguments in JSON, which each of them can be read in.

    Attributes:
        sign: text that a chat template has if its model calls tools in this way.
        opening: the marker before the first call.
        separator: between two calls; None if the model learned to write only one.
        brackets: around all of the calls, after `opening`.
        other_openings: what the model may write in place of `opening`.
    """

    sign: str
    opening: str
    before_name: str
    after_name: str
    after_arguments: str
    separator: str | None
    brackets: tuple[str, str] = ("", "")
    other_openings: tuple[str, ...] = ()

    @property
    def up_to_name(self) -> str:
        """All that comes before the name of the first call."""
        return self.opening + self.brackets[0] + self.before_name

    def spelled(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and the JSON of its arguments."""
        each = (
            self.before_name + name + self.after_name + arguments + self.after_arguments
            for name, arguments in calls
        )
        left, right = self.brackets
        return self.opening + left + (self.separator or "\n").join(each) + right


# Qwen2.5, Qwen3 and SmolLM3
HERMES = CallFormat(
    sign="<tool_call>",
    opening="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>",
)
# Qwen3.5 and Qwen3-Coder, which by themselves put tags between the same markers
XML = dataclasses.replace(HERMES, sign="<function=")
GEMMA4 = CallFormat(
    sign="<|tool_call>",
    opening="<|tool_call>",
    before_name="call:",
    after_name="",
    after_arguments="<tool_call|>",
    separator="<|tool_call>",
)
# Ministral 3, and Mistral Small from 3.2
MISTRAL = CallFormat(
    sign="[ARGS]",
    opening="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
)
# Earlier Mistrals
MISTRAL_LIST = CallFormat(
    sign="[TOOL_CALLS]",
    opening="[TOOL_CALLS]",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    brackets=("[", "]"),
)
# Granite 3.1's template asks for one marker, and the model writes the other
GRANITE = dataclasses.replace(
    MISTRAL_LIST, sign="<|tool_call|>", opening="<|tool_call|>", other_openings=("<tool_call>",)
)
# Llama 3.1 to 3.3, whose call is the whole answer
LLAMA = CallFormat(
    sign="Environment: ipython",
    opening="",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    separator=None,
)

_CALL_FORMATS = XML, HERMES, GEMMA4, MISTRAL, MISTRAL_LIST, GRANITE, LLAMA  # the first that fits
_THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>", "\n"),
    ThoughtFormat("<|channel>thought", "<channel|>", "\n"),
    ThoughtFormat("[THINK]", "[/THINK]", "", outlasts_its_turn=True),  # as Ministral 3's card asks
)


@dataclasses.dataclass(frozen=True)
class AnswerFormat:
    """None stands for what a model doesn't write, or what a request doesn't allow."""

    thought: ThoughtFormat | None = None
    calls: CallFormat | None = None

    @classmethod
    def of(cls, chat_template: str) -> "AnswerFormat":
        return cls(
            next((one for one in _THOUGHT_FORMATS if one.closing in chat_template), None),
            next((one for one in _CALL_FORMATS if one.sign in chat_template), None),
        )

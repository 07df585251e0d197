"""How the answers to one chat request are read."""

import json
from collections.abc import Collection

import numpy as np

from jspec._internal._types import JsonObject
from jspec.server.bodies import ChatBody
from jspec.server.parsing import calls
from jspec.server.parsing.families import Expected, FamilyParser
from jspec.server.parsing.message import Ending, GrowingMessage
from jspec.server.parsing.reader import AnswerReader, TextParser
from jspec.server.parsing.response_template import TemplateParser
from jspec.server.served import ServedModel
from jspec.text.tokenizer import detokenizer_after, special_tokens_in


class AnswerReading:
    """Makes a reader for each answer, and says what the engine has to do for it.

    Attributes:
        settings: changes to those of `LLM.submit`.
    """

    def __init__(
        self,
        served: ServedModel,
        body: ChatBody,
        prompt: tuple[str, np.ndarray],
        eos_ids: Collection[int],
        expected: Expected,
        own_template: JsonObject | None,
    ) -> None:
        """`prompt` is the text and its ids. With no `own_template`, jspec's parser reads."""
        self._tokenizer, (self._prompt_text, self._prompt_ids) = served.tokenizer, prompt
        self._expected, self._own_template = expected, own_template
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        in_markers = special_tokens_in(served.tokenizer, self._markers())
        in_stops = special_tokens_in(served.tokenizer, stops)

        # The engine ends an output at a stop string that is one special token, as at an end token.
        stop_tokens = {token: text for token, text in in_stops.items() if text in stops}
        shown_ends = body.stop_token_ids if body.include_stop_str_in_output else ()
        self._ends = {*eos_ids, *stop_tokens}.difference(shown_ends)
        skipped = served.special_tokens - in_markers.keys() if body.skip_special_tokens else set()
        self._hidden = skipped - in_stops.keys()
        self._ending = Ending(
            stops,
            shows_stop=body.include_stop_str_in_output,
            after_one_call=bool(expected.tools) and not body.parallel_tool_calls,
            unshown=[text for token, text in in_stops.items() if token in skipped],
        )

        # A stop string that names the end of a thought or of a call is meant for that.
        closings = [*calls.CLOSINGS, *([expected.thought.closing] if expected.thought else [])]
        raw_stops = [stop for stop in stops if any(closing in stop for closing in closings)]
        self.settings: JsonObject = {"stop": [*raw_stops, *stop_tokens.values()]}
        if in_markers:  # a grammar has to be able to ask for them
            self.settings["skip_special_tokens"] = False
        if stops or self._ending.after_one_call:
            # A reader of the engine's own ends the output at that very token.
            self.settings["new_end_condition"] = lambda: self.new_reader().add

    def new_reader(self, streams_calls: bool = False) -> AnswerReader:
        message, expected = GrowingMessage(self._ending, streams_calls), self._expected
        parser: TextParser
        if self._own_template:
            parser = TemplateParser(self._own_template, self._prompt_text, expected, message)
        else:
            parser = FamilyParser(expected, message)
        detokenizer = detokenizer_after(self._tokenizer, self._prompt_ids, skips_special=False)
        return AnswerReader(detokenizer, parser, message, self._ends, self._hidden)

    def _markers(self) -> list[str]:
        """Texts that spell out every special token that a parser needs to see."""
        if self._own_template:  # its patterns escape theirs
            return [json.dumps(self._own_template, ensure_ascii=False).replace("\\", "")]
        thought, syntaxes = self._expected.thought, self._expected.syntaxes
        markers = [thought.opening, thought.closing] if thought else []
        if syntaxes:
            markers += [*(one.opening for one in syntaxes), *calls.INNER_MARKERS, *calls.CLOSINGS]
        return markers

"""The text of one output: where a stop string cuts it, and how much of it can be shown."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from jspec.text.detokenizer import Detokenizer

# Is given each token of one output in turn, and says whether the output ends with it.
EndCondition = Callable[[int], bool]


class OutputText:
    """Every method takes all the ids so far. Nothing depends on how they were split into steps."""

    def __init__(
        self,
        new_detokenizer: Callable[[], Detokenizer],
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
        end_condition: EndCondition | None = None,
    ) -> None:
        """`special_tokens` are those that stop strings mention. They never show in the text."""
        self._new_detokenizer, self._end_condition = new_detokenizer, end_condition
        self._stops, self._special_tokens = stops, special_tokens
        self._longest = max(map(len, stops), default=0)
        self._stops_with_specials = [
            stop for stop in stops if any(token in stop for token in special_tokens.values())
        ]
        self._specials_before: dict[int, str] = {}  # by the place of the character that follows
        self._tokens_read = self._characters_shown = 0
        self._cut: int | None = None
        self.stop_string: str | None = None  # the one at the cut

    @functools.cached_property
    def _detokenizer(self) -> Detokenizer:
        return self._new_detokenizer()

    def stop_at(self, ids: Sequence[int]) -> int | None:
        """How many of `ids` it takes to complete a stop string or end condition, if they do."""
        if self._stops or self._end_condition:
            self._read(ids)
        return None if self._cut is None else self._tokens_read

    def new_text(self, ids: Sequence[int], finished: bool) -> str:
        """The text since the last call, less any end that later tokens could still change."""
        if finished:
            piece = self.whole(ids)[self._characters_shown :]
        else:
            self._read(ids)
            end = min([self._detokenizer.ready, *self._possible_stops()])
            piece = "".join(self._detokenizer.characters[self._characters_shown : end])
        self._characters_shown += len(piece)
        return piece

    def whole(self, ids: Sequence[int]) -> str:
        return self._new_detokenizer().text_of(ids)[: self._cut]

    def _read(self, ids: Sequence[int]) -> None:
        while self._cut is None and self._tokens_read < len(ids):
            token = ids[self._tokens_read]
            self._tokens_read += 1
            if token in self._special_tokens:
                place = len(self._detokenizer.characters)
                spelled = self._specials_before.get(place, "") + self._special_tokens[token]
                self._specials_before[place] = spelled[-self._longest :]
            endings = self._endings(self._detokenizer.add(token))
            found = [(at[text.find(stop)], stop) for stop, text, at in endings if stop in text]
            if found:
                self._cut, self.stop_string = min(found)
            elif self._end_condition and self._end_condition(token):
                self._cut = len(self._detokenizer.characters)

    def _possible_stops(self) -> Iterator[int]:
        """The places where a stop string may have begun."""
        for stop, text, places in self._endings(self._detokenizer.ready):
            lengths = range(1, min(len(stop), len(text) + 1))
            yield from (
                places[-n] for n in lengths if text[-n] == stop[0] and text.endswith(stop[:n])
            )

    def _endings(self, changed: int) -> Iterator[tuple[str, str, Sequence[int]]]:
        """Each stop, with the end of the text to look for it in, and each character's place."""
        if not self._stops:
            return
        characters, ready = self._detokenizer.characters, self._detokenizer.ready
        start = max(changed - self._longest, 0)
        visible = "".join(characters[start:ready])
        yield from ((stop, visible, range(start, ready)) for stop in self._stops)
        if self._stops_with_specials:
            pieces = {
                place: self._specials_before.get(place, "") + visible[place - start :][:1]
                for place in range(start, len(characters) + 1)
            }
            spelled = "".join(pieces.values())
            places = [place for place, piece in pieces.items() for _ in piece]
            yield from ((stop, spelled, places) for stop in self._stops_with_specials)

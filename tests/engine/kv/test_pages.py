"""The bookkeeping of pages, against a pool whose slots hold the text that led up to them."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jspec.engine.kv.pages import PageManager
from jspec.engine.kv.prefixes import PrefixLimit
from jspec.models.attention.paged import FULL

SIZE = 3
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=8)


def test_a_page_that_is_handed_out_again_holds_nothing_of_the_draft_model():
    pages, first, second = PageManager(SIZE, [1], PrefixLimit(0, 0, True)), [[]], [[]]
    pages.grow([2])
    pages.extend(first, FULL, SIZE)
    pages.drafted[1] = SIZE
    pages.release(first)
    pages.extend(second, FULL, SIZE)
    assert first == second == [[1]] and pages.drafted[1] == 0


class Texts(RuleBasedStateMachine):
    @initialize(
        window=st.sampled_from([0, 4]),
        state_bytes=st.sampled_from([0, 1]),
        limit=st.sampled_from([0, 4, 99]),
        pages=st.sampled_from([4, 12]),
    )
    def start(self, window, state_bytes, limit, pages):
        kinds = 1 + bool(window)
        self.limit, self.has_state = PrefixLimit(limit, limit, True), state_bytes
        self.pages = PageManager(SIZE, [1] * kinds, self.limit, window, state_bytes)
        self.pages.grow([pages] * kinds)
        self.slots, self.running, self.ended = {}, [], [[]]

    @rule(earlier=st.integers(0, 99), more=tokens)
    def arrive(self, earlier, more):
        known = self.ended + [text for text, _ in self.running]
        text = known[earlier % len(known)] + more[1:]
        hit = self.pages.find(np.array(text))
        assert hit.state == (text[: hit.length] if self.has_state and hit.length else None)
        table = self.pages.share(hit)
        sources = [[own.pop()] if hit.length % SIZE else [] for own in table]
        has_room = all(self.pages.extend(table, kind, hit.length) for kind in range(len(table)))
        for kind, source in enumerate(sources):
            for slot in range(hit.length % SIZE * has_room):
                self.slots[kind, table[kind][-1], slot] = self.slots[kind, source[0], slot]
        self.pages.release(sources)
        if has_room:
            self.running.append((text[: hit.length], table))
            self.grow(-1, text[hit.length :], keeps=True)
        else:
            self.pages.release(table)

    @precondition(lambda self: self.running)
    @rule(place=st.integers(0, 9), more=tokens, keeps=st.booleans())
    def grow(self, place, more, keeps):
        text, table = self.running[place % len(self.running)]
        if not all(self.pages.extend(table, k, len(text + more)) for k in range(len(table))):
            return self.leave(place)
        for token in more:
            for kind, own in enumerate(table):
                page = own[len(text) // SIZE]
                assert self.pages.kinds[kind].holders[page] == 1
                self.slots[kind, page, len(text) % SIZE] = [*text, token]
            text.append(token)
        if keeps:
            self.pages.keep(table, np.array(text), list(text) if self.has_state else None)
        self.pages.give_back(table, len(text))

    @precondition(lambda self: self.running)
    @rule(place=st.integers(0, 9))
    def leave(self, place):
        text, table = self.running.pop(place % len(self.running))
        self.pages.keep(table, np.array(text), list(text) if self.has_state else None)
        self.pages.release(table)
        self.pages.trim()
        self.ended.append(text)
        assert len(self.pages.kinds[0].cached) <= self.limit.most_bytes

    @precondition(lambda self: not self.running)
    @rule(size=st.sampled_from([3, 6, 12]))
    def resize(self, size):
        before = self.pages.compact([size] * len(self.pages.kinds))
        moved = {(kind, old): new for kind, own in enumerate(before) for new, old in enumerate(own)}
        self.slots = {
            (kind, moved[kind, page], slot): text
            for (kind, page, slot), text in self.slots.items()
            if (kind, page) in moved
        }

    @invariant()
    def each_text_sees_only_itself(self):
        for text, table in self.running:
            for kind, own in enumerate(table):
                first = max(len(text) - self.pages.window, 0) * kind
                for place in range(first, len(text)):
                    assert self.slots[kind, own[place // SIZE], place % SIZE] == text[: place + 1]
                assert not any(own[: first // SIZE])

    @invariant()
    def every_page_is_held_cached_or_free(self):
        for kind, allocator in enumerate(self.pages.kinds):
            held = [page for _, table in self.running for page in table[kind] if page]
            assert sorted(allocator.holders.elements()) == sorted(held)
            each = [*allocator.holders, *allocator.cached, *allocator._free]
            assert (
                sorted(each) == list(range(1, allocator.touched))
                and allocator.touched <= allocator.size
            )


TestTexts = Texts.TestCase
TestTexts.settings = settings(max_examples=300, stateful_step_count=25)

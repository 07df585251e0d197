"""Trees as SVG. Steps follow each other like words, with the answer along the top of each line.

It has no style sheet and no background. Every colour can be read on white and on black, since a
notebook may show it as an image, which can't see the page's theme.
"""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jspec.text.trees.outline import columns, counted, depth_first, percent, totals, visible

if TYPE_CHECKING:
    from jspec.text.trees.steps import DraftNode, DraftTree

# In pixels.
_WIDTH, _MARGIN = 860, 8
_FONT, _SMALL_FONT, _PITCH = 13, 10, 0.61  # a character's width, for a size of 1
_BOX, _ROW, _PADDING, _LINK = 20, 24, 5, 12
_BETWEEN_STEPS, _BETWEEN_LINES, _NUMBER, _CHART = 14, 10, 13, 36

_MOST_CHARACTERS, _MOST_BARS = 20, 200
_GREY, _TARGET = "#7d8590", "#59636e"
_USUAL_COLORS = {
    "Ngram": "#1f74d6",
    "Recycle": "#9a55d4",
    "DraftModel": "#1f883d",
    "TranslatedDraftModel": "#1f883d",
    "SelfDraft": "#1f883d",
    "DraftHead": "#c4590a",
    "grammar": "#0c8599",
}
_OTHER_COLORS = ("#cf3f7f", "#8c7a00", "#d13b3b")


class _TokenBox(NamedTuple):
    text: str
    color: str
    draft: "DraftNode | None" = None  # None for the target's own token

    @property
    def label(self) -> str:
        label = visible(self.text).replace(" ", "·")
        return label if len(label) <= _MOST_CHARACTERS else label[: _MOST_CHARACTERS - 1] + "…"

    @property
    def note(self) -> str:
        return percent(self.draft.probability) if self.draft else ""

    @property
    def width(self) -> int:
        note = _width_of(" " + self.note, _SMALL_FONT) if self.note else 0
        return _width_of(self.label, _FONT) + note + 2 * _PADDING

    def drawn(self, x: int, y: int) -> str:
        draft, title = self.draft, f"{self.text!r}: the target's own"
        paint, ink = f'fill="{self.color}"', "#fff"
        if draft:
            title = f"{self.text!r} ({draft.token_id}): {draft.source}, {draft.outcome}"
        if draft and draft.outcome != "accepted":
            dashes = ' stroke-dasharray="3 2"' if draft.outcome == "cut" else ""
            paint, ink = f'fill="{self.color}" fill-opacity=".08"{dashes}', _GREY
        end = x + self.width - _PADDING
        return (
            f"<g><title>{html.escape(visible(title))}</title>"
            f'<rect x="{x}" y="{y}" width="{self.width}" height="{_BOX}" rx="4" '
            f'stroke="{self.color}" {paint}/>'
            + _text(x + _PADDING, y + 14, self.label, ink)
            + (_text(end, y + 14, self.note, ink, _SMALL_FONT, "end") if draft else "")
            + "</g>"
        )


class _Figure(NamedTuple):
    """Markup whose top left corner is at the origin."""

    markup: str
    width: int
    height: int

    def at(self, x: int, y: int) -> str:
        return f'<g transform="translate({x} {y})">{self.markup}</g>'


def as_svg(trees: Sequence["DraftTree"], max_steps: int) -> str:
    shown, hidden = trees[:max_steps], trees[max_steps:]
    colors = _colors(shown)
    parts = [_line(totals(trees))]
    if hidden:
        parts.append(_chart(trees, len(shown)))
    if shown:
        parts.append(_flowed(list(_legend(shown, colors)), _BETWEEN_STEPS, 6))
        steps = [_step(tree, colors) for tree in shown]
        parts.append(_flowed(steps, _BETWEEN_STEPS, _BETWEEN_LINES))
    if hidden:
        rest = f"[{len(shown)}:]"
        parts.append(_line(f"… and {counted(len(hidden), 'more step')}: the slice {rest} has them"))
    tops = list(itertools.accumulate((part.height + 12 for part in parts), initial=_MARGIN))
    width, height = max(part.width for part in parts) + 2 * _MARGIN, tops[-1]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-size="{_FONT}" '
        f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace">\n'
        + "\n".join(part.at(_MARGIN, top) for part, top in zip(parts, tops, strict=False))
        + "\n</svg>\n"
    )


def _colors(trees: Sequence["DraftTree"]) -> dict[str, str]:
    sources = sorted({draft.source for tree in trees for draft in tree.drafts})
    others = itertools.cycle(_OTHER_COLORS)
    return {source: _USUAL_COLORS.get(source) or next(others) for source in sources}


def _step(tree: "DraftTree", colors: dict[str, str]) -> _Figure:
    """Each box lies to the right of its parent. A first child shares its parent's row."""
    accepted = [index for index, draft in enumerate(tree.drafts) if draft.outcome == "accepted"]
    entries = []  # each box with its own index and its parent's, in the order of the rows
    for index in depth_first(tree):
        draft = tree.drafts[index]
        entries.append((_TokenBox(draft.text, colors[draft.source], draft), index, draft.parent))
    if len(tree.texts) > len(accepted):
        own = _TokenBox(tree.texts[-1], _TARGET), len(tree.drafts), max(accepted, default=-1)
        entries.insert(len(accepted), own)

    ends, previous, y = {-1: (2, _NUMBER)}, -1, _NUMBER  # where each box's links start
    links, boxes = [], []
    for box, index, parent in entries:
        y += _ROW * (parent != previous)
        start, parents_y = ends[parent]
        ends[index], previous = (start + _LINK + box.width, y), index
        links.append(f"M{start} {parents_y + _BOX // 2}h{_LINK // 2}V{y + _BOX // 2}h{_LINK // 2}")
        boxes.append(box.drawn(start + _LINK, y))
    markup = (
        f'<path d="{"".join(links)}" fill="none" stroke="{_GREY}"/>'
        f'<circle cx="2" cy="{_NUMBER + _BOX // 2}" r="2.5" fill="{_GREY}"/>'
        + _text(0, _NUMBER - 4, str(tree.step), _GREY, _SMALL_FONT)
        + "".join(boxes)
    )
    return _Figure(markup, max(end for end, _ in ends.values()), y + _BOX)


def _legend(trees: Sequence["DraftTree"], colors: dict[str, str]) -> Iterator[_Figure]:
    keys = {name: f'fill="{color}"' for name, color in ({"target": _TARGET} | colors).items()}
    outcomes = {draft.outcome for tree in trees for draft in tree.drafts}
    hollow = f'fill="none" stroke="{_GREY}"'
    if "rejected" in outcomes:
        keys["rejected"] = hollow
    if "cut" in outcomes:
        keys["right, but past the end"] = f'{hollow} stroke-dasharray="3 2"'
    for name, paint in keys.items():
        label = _line(visible(name))
        swatch = f'<rect y="1" width="12" height="12" rx="3" {paint}/>'
        yield _Figure(swatch + label.at(17, 0), 17 + label.width, label.height)
    if outcomes:
        yield _line("%: promised for the whole path")


def _chart(trees: Sequence["DraftTree"], shown: int) -> _Figure:
    """Tokens a step along the whole answer. The steps that are drawn below are darker."""
    size = -(-len(trees) // _MOST_BARS)
    groups = [trees[first : first + size] for first in range(0, len(trees), size)]
    means = [sum(len(tree.token_ids) for tree in group) / len(group) for group in groups]
    pitch, most, bars = _WIDTH / len(groups), max(1, *means), []
    for place, mean in enumerate(means):
        height, opacity = _CHART * mean / most, 1 if place * size < shown else 0.45
        bars.append(
            f'<rect x="{place * pitch:.1f}" y="{_CHART - height:.1f}" width="{0.8 * pitch:.1f}" '
            f'height="{height:.1f}" fill="{_GREY}" opacity="{opacity}"/>'
        )
    caption = f"tokens a step, up to {most:.3g}, in steps {trees[0].step} to {trees[-1].step}"
    if size > 1:
        caption += f"; a bar is the mean of {size}"
    markup = "".join(bars) + _text(0, _CHART + 13, caption, _GREY, _SMALL_FONT)
    return _Figure(markup, _WIDTH, _CHART + 16)


def _flowed(figures: Sequence[_Figure], across: int, down: int) -> _Figure:
    """From left to right, in lines. One that is wider than a line widens the picture."""
    placed, x, y, right, bottom = [], 0, 0, 0, 0
    for figure in figures:
        if x and x + figure.width > _WIDTH:
            x, y = 0, bottom + down
        placed.append(figure.at(x, y))
        right, bottom = max(right, x + figure.width), max(bottom, y + figure.height)
        x += figure.width + across
    return _Figure("\n".join(placed), right, bottom)


def _line(text: str) -> _Figure:
    return _Figure(_text(0, 12, text, _GREY), _width_of(text, _FONT), 14)


def _text(x: int, y: int, text: str, color: str, size: int = _FONT, anchor: str = "start") -> str:
    extras = f' font-size="{size}"' * (size != _FONT)
    extras += f' text-anchor="{anchor}"' * (anchor != "start")
    return f'<text x="{x}" y="{y}" fill="{color}"{extras}>{html.escape(text)}</text>'


def _width_of(text: str, size: int) -> int:
    return round(columns(text) * size * _PITCH)

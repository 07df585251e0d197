"""Refuses the patterns and schemas on which llguidance would hang or overflow its stack."""

import collections
import contextlib
import graphlib
import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jspec._internal._types import Json, JsonObject

MOST_CHARACTERS = 1_000_000
MOST_OPERATORS = 4_000  # of a regex: groups and repetitions
MOST_LEVELS = 400
MOST_RULES = 2_000  # of a grammar, with its groups
MOST_REPEATS = 100_000  # that its bounds add up to

_LITERALS = re.compile(r"\\.|\[(?:\\.|[^\\\]]){1,200}\]|(?<=\()\?", re.DOTALL)
_BOUNDS = re.compile(r"[{~][\d\s,.]+")  # of a repetition
_IN_PLACE = ("allOf", "anyOf", "oneOf")  # their members describe the very same value
_DEFINITIONS = ("$defs", "definitions")


def check_size(argument: str, text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(
            f"{argument} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}"
        )


def check_regex(argument: str, pattern: str) -> None:
    check_size(argument, pattern)
    operators = _LITERALS.sub("", pattern)
    if (count := sum(map(operators.count, "(?*+{"))) > MOST_OPERATORS:
        raise ValueError(
            f"{argument} has {count:,} groups and repetitions, and the limit is {MOST_OPERATORS:,}"
        )


def check_grammar(rules: str) -> None:
    """Signs inside strings count too, since only llguidance can tell where those end."""
    check_regex("grammar", rules)
    signs = ":", "(", "[", "%json"
    if (count := sum(map(rules.replace("::=", ":").count, signs))) > MOST_RULES:
        raise ValueError(f"grammar has {count:,} rules and groups, and the limit is {MOST_RULES:,}")
    bounds = re.findall(r"\d+", " ".join(_BOUNDS.findall(rules)))
    if sum(map(float, bounds)) > MOST_REPEATS:
        raise ValueError(f"the bounds of grammar's repetitions add up to over {MOST_REPEATS:,}")
    for keyword in re.finditer(r"%json[^{%]*(?={)", rules):
        with contextlib.suppress(json.JSONDecodeError):  # llguidance will say so
            check_schema(json.JSONDecoder().raw_decode(rules, keyword.end())[0])


class _Place(NamedTuple):
    schema: JsonObject
    level: int
    is_in_place: bool


def check_schema(root: JsonObject) -> None:
    """llguidance recurses through `$ref`s, so those count towards a schema's depth."""
    everything = [place.schema for place in _walk(root, with_definitions=True)]
    for schema in everything:
        by_name = schema.get("patternProperties")
        for pattern in schema.get("pattern"), *(by_name if isinstance(by_name, dict) else ()):
            if isinstance(pattern, str):
                check_regex("a pattern in json_schema", pattern)

    targets, levels = {id(root): root}, dict[int, int]()
    references, loops = dict[int, set[int]](), dict[int, set[int]]()
    waiting, unresolved = collections.deque([root]), set()
    while waiting:
        key, places = id(waiting[0]), list(_walk(waiting.popleft(), with_definitions=False))
        levels[key], references[key], loops[key] = max(one.level for one in places), set(), set()
        for place in places:
            if not isinstance(reference := place.schema.get("$ref"), str):
                continue
            if (target := resolved(root, reference)) is None:
                unresolved.add(reference)
                continue
            references[key].add(id(target))
            loops[key] |= {id(target)} if place.is_in_place else set()
            if id(target) not in targets:
                waiting.append(targets.setdefault(id(target), target))
    try:
        graphlib.TopologicalSorter(loops).prepare()
    except graphlib.CycleError:
        raise ValueError("json_schema has a $ref that leads straight back to itself") from None

    depth = _longest_chain(levels, references)
    has_scopes = any(str(one.get("$id", "#"))[:1] != "#" for one in everything[1:])
    if unresolved or has_scopes:  # anchors and ids could chain all that is referred to
        named = {one["$ref"] for one in everything if isinstance(one.get("$ref"), str)}
        count = sum("$ref" in one for one in everything) if has_scopes else len(named)
        depth = (count + 1) * max(one.level for one in _walk(root, with_definitions=True))
    if depth > MOST_LEVELS:
        raise ValueError(
            f"json_schema is up to {depth:,} levels deep, counting those behind each $ref, and the "
            f"limit is {MOST_LEVELS}"
        )


def _walk(start: JsonObject, with_definitions: bool) -> Iterator[_Place]:
    """Every object in `start`, itself first."""
    stack: list[tuple[Json, int, bool]] = [(start, 1, True)]
    while stack:
        node, level, is_in_place = stack.pop()
        if isinstance(node, list):
            stack += [(one, level, is_in_place) for one in node if isinstance(one, dict | list)]
            continue
        yield _Place(node, level, is_in_place)
        for key, value in node.items():
            is_skipped = key in _DEFINITIONS and level == 1 and not with_definitions
            if isinstance(value, dict | list) and not is_skipped:
                stack.append((value, level + 1, is_in_place and key in _IN_PLACE))


def resolved(root: JsonObject, reference: str) -> JsonObject | None:
    """What a JSON pointer names."""
    head, *parts = urllib.parse.unquote(reference).split("/")
    node: Json = root if head == "#" else None
    for part in (part.replace("~1", "/").replace("~0", "~") for part in parts):
        if isinstance(node, list):
            node = node[int(part)] if part.isdecimal() and int(part) < len(node) else None
        else:
            node = node.get(part) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def _longest_chain(levels: Mapping[int, int], references: Mapping[int, set[int]]) -> int:
    """An upper bound: a chain may pass through every definition in a cycle of references."""
    from scipy import sparse  # slow to import

    number = {key: index for index, key in enumerate(levels)}
    edges = [(number[key], number[other]) for key in levels for other in references[key]]
    sources, ends = np.array(edges, int).reshape(-1, 2).T
    graph = sparse.csr_matrix((np.ones(len(edges)), (sources, ends)), (len(levels),) * 2)
    _, rings = sparse.csgraph.connected_components(graph, connection="strong")
    own = np.bincount(rings, list(levels.values()))
    below: dict[int, set[int]] = {ring: set() for ring in range(len(own))}
    for source, end in zip(rings[sources].tolist(), rings[ends].tolist(), strict=True):
        below[source] |= {end} - {source}
    depths: dict[int, int] = {}
    for ring in graphlib.TopologicalSorter(below).static_order():
        depths[ring] = int(own[ring]) + max((depths[other] for other in below[ring]), default=0)
    return max(depths.values())

"""What a grammar takes for text, and what it refuses before llguidance can hang or crash."""

import copy
import json

import numpy as np
import pydantic
import pytest
from tokenizers import AddedToken

from jspec import LLM
from jspec.grammar import Grammar, GrammarParser, Lexicon, limits
from tests.text import tokenizers_for_tests


def with_tags(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "<table>")]
    )
    return tokenizer


def matches(grammar, tokenizer, ids, **options):
    lexicon = Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id], **options)
    parser = GrammarParser(grammar, lexicon)
    for length, token in enumerate([*ids, tokenizer.eos_token_id]):
        if not np.unpackbits(parser.mask(ids[:length]).view(np.uint8), bitorder="little")[token]:
            return False
    return True


@pytest.mark.parametrize(
    "kind", [tokenizers_for_tests.byte_level, tokenizers_for_tests.byte_fallback]
)
def test_a_grammars_text_is_what_the_result_shows(kind):
    tokenizer = with_tags(kind()[0])

    def accepts(pattern, text, **options):
        ids = tokenizer.encode(text, add_special_tokens=False)
        return matches(Grammar.from_regex(pattern), tokenizer, ids, **options)

    assert accepts("<think>[a-z é]+</think>(yes|no)", "<think>ab é</think>no")
    assert accepts(".*", "a<table>") and not accepts("[^<]*", "a<table>")
    assert not accepts(".*", "a<|im_start|>")
    assert accepts(r"a<\|im_start\|>b", "a<|im_start|>b", skips_special=False)


def test_an_answer_with_ordinary_added_tokens(checkpoint):
    llm = LLM(checkpoint, tokenizer=with_tags(LLM(checkpoint).tokenizer), tune=False)
    thought = llm.generate("a", regex="<think>[a-z]{3}</think>(yes|no)")
    assert thought.finish_reason == "eos" and thought.token_ids[0] == 257
    assert llm.generate("a", json_schema={"const": "<table>"}).text == '"<table>"'


class Inner(pydantic.BaseModel):
    a: int


class Open(pydantic.BaseModel, extra="allow"):
    a: int


class Outer(pydantic.BaseModel):
    closed: Inner
    open: Open
    table: dict[str, int]


def test_a_class_gives_only_its_fields_and_a_dict_keeps_json_schemas_meaning():
    tokenizer = tokenizers_for_tests.byte_level()[0]

    def accepts(schema, **changes):
        value = {"closed": {"a": 1}, "open": {"a": 1, "b": 2}, "table": {"c": 3}} | changes
        return matches(
            Grammar.from_json_schema(schema), tokenizer, tokenizer.encode(json.dumps(value))
        )

    assert accepts(Outer) and not accepts(Outer, more=1)
    assert not accepts(Outer, closed={"a": 1, "b": 2})
    assert accepts(Outer.model_json_schema(), closed={"a": 1, "b": 2}, more=1)


def chain(count, link=lambda reference: reference, name="#/$defs/d{}".format):
    definitions = {f"d{n}": link({"$ref": name(n + 1)}) for n in range(count)}
    return {"$defs": definitions | {f"d{count}": {"type": "null"}}, "$ref": name(0)}


def anchored(count):
    schema = chain(count, name="#d{}".format)
    schema["$defs"] = {name: one | {"$anchor": name} for name, one in schema["$defs"].items()}
    return schema


def in_a_property(reference):
    return {"type": "object", "properties": {"next": reference}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (lambda: chain(1000), "levels deep"),
        (lambda: chain(1000, in_a_property), "levels deep"),
        (lambda: anchored(1000), "levels deep"),
        (lambda: chain(999, in_a_property, lambda n: f"#/$defs/d{n % 999}"), "levels deep"),
        (lambda: {"enum": list(range(10**6))}, "limit is 1,000,000"),
        (lambda: {"type": "string", "pattern": "a?b?" * 50_000}, "limit is 4,000"),
        (lambda: {"$ref": "#"}, "back to itself"),
        (lambda: chain(2, lambda one: {"anyOf": [one]}, lambda n: f"#/$defs/d{n % 2}"), "itself"),
    ],
)
def test_a_schema_past_a_limit_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        Grammar.from_json_schema(schema())


def test_what_is_within_the_limits_compiles():
    tokenizer = tokenizers_for_tests.byte_level()[0]
    flat = {f"d{n}": {"const": n} for n in range(1000)}
    schemas = [
        (chain(limits.MOST_LEVELS - 2), "null"),
        (chain(limits.MOST_LEVELS // 3 - 1, in_a_property), "{}"),
        ({"$defs": flat, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in flat]}, "999"),
        (in_a_property({"$ref": "#"}), '{"next": {}}'),
        (anchored(3), "null"),
    ]
    for schema, text in schemas:
        assert matches(Grammar.from_json_schema(schema), tokenizer, tokenizer.encode(text))
    words = "|".join(rf"w\?[*+]{n}" for n in range(5000))
    assert matches(Grammar.from_regex(words), tokenizer, tokenizer.encode("w?*4999"))
    for optional in "a?b?", "(a|)(b|)":
        with pytest.raises(ValueError, match="limit is 4,000"):
            Grammar.from_regex(optional * 50_000)

"""Schemas through the trial process, the rules and llguidance."""

import itertools
import json

import jsonschema
import numpy as np
import pytest

from npu_forward import InputError
from npu_forward.runtime.batching.grammar import Grammars
from npu_forward.runtime.generation.schemas.compiler import Subject, compile_schemas
from npu_forward.runtime.jobs import Grammar
from tests.support.chat_models import tokenizer_for

END = 256
TOKENIZER = tokenizer_for(None)
GRAMMARS = Grammars(TOKENIZER, 259, frozenset({END}))
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
SEARCH = {
    "type": "object",
    "properties": {"limit": SMALL, "query": {"type": "string", "maxLength": 8}, "größe": {"enum": ["s", 1]}},
    "required": ["query"],
}
NESTED = {
    "type": "object",
    "properties": {
        "searches": {"type": "array", "items": {"$ref": "#/$defs/search"}, "minItems": 1, "maxItems": 3},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "colour": {"anyOf": [{"$ref": "#/$defs/colour"}, {"type": "null"}], "default": None},
    },
    "required": ["searches"],
    "$defs": {"search": SEARCH, "colour": {"enum": ["red", "blue"]}},
}


def constraint(schema, tool="f", is_strict=False):
    [rules] = compile_schemas([Subject(schema, is_strict, tool)])
    return GRAMMARS.constraint(Grammar(f"start: {rules.start}\n{rules.lark}"))


def allows(schema, value, **options):
    matcher = constraint(schema, **options)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    for token in [*TOKENIZER.encode(text), END]:
        matcher.mask(logits := np.zeros(259, np.float32))
        if logits[token]:
            return False
        if matcher.accept(token):
            break
    return True


@pytest.mark.parametrize("tool", ["f", None])
def test_an_optional_property_may_come_before_or_after_any_other(tool):
    for pairs in itertools.permutations({"limit": 3, "query": "otters", "größe": 1}.items()):
        assert allows(SEARCH, dict(pairs), tool=tool)
        assert allows(
            NESTED, {"colour": "red", "next": {"searches": [dict(pairs)]}, "searches": [dict(pairs)]}, tool=tool
        )
    for wrong in ({"limit": 3}, {}, {"query": 1}, {"query": "a", "other": 1}, '{"query": "a", "query": "b"}'):
        assert not allows(SEARCH, wrong, tool=tool)


CLOSED = SEARCH | {"additionalProperties": False}
UNTYPED = {"properties": SEARCH["properties"], "required": ["query"]}
SPELLINGS = {
    "unknown keywords": SEARCH | {"$id": "urn:search", "x-order": 1, "nullable": True, "example": {}},
    "counted": SEARCH | {"minProperties": 1, "maxProperties": 3},
    "no type": UNTYPED,
    "two types": SEARCH | {"type": ["object", "null"]},
    "reference": {"type": "object", "$ref": "#/$defs/a~1b", "$defs": {"a/b": CLOSED}},
    "allOf": {"allOf": [{"$ref": "#/definitions/search"}], "definitions": {"search": CLOSED}},
    "in two halves": {"allOf": [{"properties": {"limit": SMALL}}, UNTYPED]},
    "oneOf": {"oneOf": [SEARCH, {"type": "null"}]},
    "either is required": SEARCH | {"required": [], "anyOf": [{"required": ["query"]}, {"required": ["größe"]}]},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_order_is_free_however_the_object_is_spelt(spelling):
    schema = SPELLINGS[spelling]
    assert allows(schema, {"query": "otters", "limit": 3}) and allows(schema, {"limit": 3, "query": "otters"})
    for wrong in ({"limit": 3}, {"query": "a", "limit": 100}, {"query": "a", "other": 1}):
        assert not allows(schema, wrong)


def test_the_order_is_free_behind_any_pointer_and_under_any_key():
    schema = {"properties": {"a": SEARCH, "b": {"additionalProperties": {"$ref": "#/properties/a"}, "type": "object"}}}
    assert allows(schema, {"b": {"first": {"query": "otters", "limit": 3}}})
    assert not allows(schema, {"b": {"first": {"limit": 3}}})


def test_properties_are_counted():
    schema = SEARCH | {"required": [], "minProperties": 2, "maxProperties": 2}
    pairs = list({"größe": 1, "query": "a", "limit": 1}.items())
    assert [allows(schema, dict(pairs[:count])) for count in range(4)] == [False, False, True, False]


def test_a_closed_half_of_an_object_still_forbids_the_other_halfs_properties():
    schema = {"allOf": [CLOSED, {"properties": {"fast": {"type": "boolean"}}}]}
    assert allows(schema, {"query": "a"}) and not allows(schema, {"query": "a", "fast": True})


def test_content_keeps_the_order_of_its_required_properties_and_arguments_need_not():
    schema, backwards = SEARCH | {"required": ["limit", "query"]}, {"query": "a", "limit": 1}
    assert allows(schema, backwards) and not allows(schema, backwards, tool=None)


def test_an_object_that_allows_other_keys_has_them_in_any_order_too():
    schema = SEARCH | {"additionalProperties": {"type": "boolean"}}
    assert allows(schema, {"fast": True, "query": "a", "limit": 1})
    assert not allows(schema, {"query": "a", "limit": True})


@pytest.mark.parametrize("tool", ["f", None])
def test_whatever_the_rules_allow_fits_the_schema(tool):
    random, closers = np.random.RandomState(0), TOKENIZER.encode('}]"n')
    for _ in range(30):
        matcher, ids = constraint(NESTED, tool), []
        while not (ids and matcher.accept(ids[-1])):
            logits = random.rand(259).astype(np.float32)
            logits[closers] += 0.2
            matcher.mask(logits)
            ids.append(int(logits.argmax()))
        jsonschema.validate(json.loads(TOKENIZER.decode(ids)), NESTED)


UNENFORCEABLE = [
    ({"type": "string", "pattern": "^(?!\\.)[a-z.]+$"}, "a.b", "pattern: look-around"),
    ({"type": "string", "pattern": "^" + "a?" * 30_000 + "$"}, "a", "pattern: it is longer"),
    ({"type": "string", "pattern": "^.*[a-m].{30}$"}, "z", "pattern: lexer"),
    ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
    ({"type": "string", "format": "file-path"}, "/", "format"),
    ({"type": "int"}, 1, "type"),
    ({"$ref": "https://example.com/schema.json"}, 1, "ref: it points outside"),
    ({"type": "integer", "minimum": 5, "maximum": 1}, 3, "unsatisfiable"),
    ({"$ref": "#/$defs/missing"}, 3, "missing"),
]


@pytest.mark.parametrize(("part", "value", "words"), UNENFORCEABLE, ids=[words for *_, words in UNENFORCEABLE])
def test_only_what_cannot_be_enforced_is_skipped_unless_the_tool_is_strict(part, value, words):
    schema = {"type": "object", "properties": {"odd": part, "count": SMALL}, "required": ["odd", "count"]}
    assert allows(schema, {"odd": value, "count": 1}) and not allows(schema, {"odd": value, "count": "1"})
    with pytest.raises(InputError, match=f"the tool send/mail cannot be enforced: .*{words}"):
        constraint(schema, "send/mail", is_strict=True)


def test_a_schema_that_would_crash_the_compiler_is_refused_or_for_a_tool_only_outlined():
    chain = {f"d{index}": {"type": "array", "items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(1300)}
    schema = {"properties": {"deep": {"$ref": "#/$defs/d0"}, "count": SMALL}, "$defs": chain | {"d1300": {}}}
    with pytest.raises(InputError, match="too complex"):
        constraint(schema, tool=None)
    assert allows(schema, {"deep": [], "count": 1}) and not allows(schema, {"count": "1"})

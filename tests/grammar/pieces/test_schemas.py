"""What a schema's grammar can finish is valid, and what users expect to be allowed is."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.grammar.pieces.walker import is_valid, validator_for

STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def check(walker, schema, instances, walks=30):
    """The grammar agrees with jsonschema on each instance, and all its walks are valid."""
    validator = validator_for(schema)
    offers = [json.dumps(each, ensure_ascii=False) for each in instances]
    outcome = walker.ask(json.dumps(schema), walks=walks, offers=offers)
    assert outcome.error is None
    assert dict(zip(offers, outcome.accepted, strict=True)) == {
        offer: is_valid(validator, offer) for offer in offers
    }
    assert outcome.walked
    assert [text for text in outcome.walked if not is_valid(validator, text)] == []


EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]+@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$"

CASES = {
    "anything": ({}, [None, 1.5e-7, 'a"\n😀', [1, [{}]], {"a": {"b": []}}]),
    "only annotations": ({"title": "t", "$comment": "c"}, [1, {"a": None}]),
    "types": ({"type": ["integer", "null"]}, [1, -20, None, 1.5, "1", True]),
    "lengths": (
        STRING | {"minLength": 2, "maxLength": 5},
        ["a", "é😀", 'a"\n', "abcde", "abcdef", "a\n\n\n\n\n"],
    ),
    "long maximum": (
        STRING | {"maxLength": 1000},
        ["", "a" * 1000, "a" * 1001, "line\n" * 20, "a\n" * 500, "a\n" * 501, '\\"' * 500],
    ),
    "long minimum": (
        STRING | {"minLength": 20},
        ["a" * 19, "a" * 20, "a" * 19 + '"\n', "\n" * 19, "\n" * 20, 'He said "hello" to me'],
    ),
    "counted class": (STRING | {"pattern": r"^[\s\S]{1,500}$"}, ["", "a\n" * 250, "a\n" * 251]),
    "late escapes": (STRING | {"pattern": r"^\w+: .*$", "maxLength": 500}, ['title: "b"', '"b"']),
    "uri": (
        STRING | {"format": "uri", "maxLength": 2083},
        ["http://my_host:11434/", "postgres://ann:pw@db/x", "a b", "https://a.com/" + "a" * 999],
    ),
    "email": (STRING | {"format": "email"}, ["o'brien@example.ie", "a"]),
    "exponents": (NUMBER | {"exclusiveMinimum": 0}, [1e-5, 6.022e23, -1e-5, -1e23]),
    "small exponents": (NUMBER | {"minimum": -1, "maximum": 1}, [3e-7, -3e-7, 1e23, -1e23]),
    "negative exponents": (NUMBER | {"maximum": 0}, [3e-7, -3e-7, 1e23, -1e23]),
    "unanchored pattern": (STRING | {"pattern": "ab+"}, ["cabbd", "ab", "ac", '"ab\n']),
    "pattern with escapes": (STRING | {"pattern": r'^["\\\n\x01]+$'}, ['"\\\n\x01', "n", ""]),
    "pattern and length": (
        STRING | {"pattern": "^[a-z][a-z_]*$", "maxLength": 40},
        ["a" * 40, "a" * 41, "_"],
    ),
    "two patterns": (
        {"allOf": [STRING, {"pattern": "^a"}, {"pattern": "z$"}]},
        ["az", "a-z", "a", "z"],
    ),
    "classes that Python widens": (
        STRING | {"pattern": r"^\D\W\S$"},
        ["a-b", "٣-b", "aéb", "a-\u00a0"],
    ),
    "format and lookahead": (
        STRING | {"format": "email", "pattern": EMAIL},
        ["a.b@c.org", "a..b@c.org", "a"],
    ),
    "date": (
        STRING | {"format": "date"},
        ["2024-02-29", "2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"],
    ),
    "unknown format": (INTEGER | {"format": "int32"}, [1, "1"]),
    "integer bounds": (
        INTEGER | {"minimum": -17, "exclusiveMaximum": 230},
        [-18, -17, 0, 99, 229, 230, 1000],
    ),
    "number bounds": (
        NUMBER | {"exclusiveMinimum": 0, "maximum": 1.25},
        [0, 0.0, 0.001, 1, 1.25, 1.251, -0.5],
    ),
    "bounds between integers": (INTEGER | {"minimum": 0.5, "maximum": 2.5}, [0, 1, 2, 3]),
    "64 bits": (INTEGER | {"minimum": 0, "maximum": 2**63 - 1}, [2**63 - 1, 2**63, -1]),
    "a narrow interval": (
        NUMBER | {"exclusiveMinimum": 0.1, "exclusiveMaximum": 0.1000000000000001},
        [0.1],
    ),
    "multiples": (INTEGER | {"multipleOf": 7, "minimum": -10}, [-14, -7, 0, 700, 701]),
    "fractional multiples": (NUMBER | {"multipleOf": 0.25}, [0.75, 3, 0.8, 0.125]),
    "draft 4 bounds": (DRAFT_4 | INTEGER | {"minimum": 3, "exclusiveMinimum": True}, [3, 4]),
    "enum with siblings": (
        {"enum": ["a", "bb", 1, None], "type": "string", "minLength": 2},
        ["a", "bb", 1],
    ),
    "large enum": (
        {"enum": [f"é{n}" for n in range(300)] + ["è"]},
        ["é0", "é29", "é299", "é300", "è", "é"],
    ),
    "structured const": (
        {"const": {"a": [1, "\0"], "b": {}}},
        [{"a": [1, "\0"], "b": {}}, {"a": [1]}],
    ),
    "optional properties": (
        record(["b"], a=STRING, b=INTEGER, c=NULL),
        [{"b": 1}, {"a": "", "b": 1, "c": None}, {"a": ""}, {}],
    ),
    "required without a property": (record(["b"], a=STRING), [{"b": [1]}, {"a": ""}]),
    "names with escapes": (record(['"\\\n'], **{'"\\\n': INTEGER}), [{'"\\\n': 1}, {}]),
    "other properties": (
        record(a=STRING) | {"additionalProperties": INTEGER},
        [{"a": "", "ab": 1, "": 2}, {"a": 1}, {"b": ""}],
    ),
    "pattern properties": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": False},
        [{"a": 1, "ab": 5}, {"ab": 1}, {"c": 1}],
    ),
    "property names": (
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}},
        [{"x": 1, "y": 2}, {"z": 1}],
    ),
    "property counts": (
        record(a=NULL, b=NULL, c=NULL) | {"minProperties": 1, "maxProperties": 2},
        [{}, {"c": None}, {"a": None, "c": None}, dict.fromkeys("abc")],
    ),
    "unevaluated properties": (
        {"allOf": [record(a=NULL)], "properties": {"b": NULL}, "unevaluatedProperties": False},
        [{"b": None, "a": None}, {"c": None}],
    ),
    "item counts": (array(INTEGER, minItems=2, maxItems=3), [[1] * n for n in range(5)]),
    "many items": (
        array(NULL, minItems=130, maxItems=200),
        [[None] * n for n in (129, 130, 200, 201)],
    ),
    "tuple": (array(False, prefixItems=[STRING, INTEGER]), [[], [""], ["", 1], ["", 1, 1], [1]]),
    "draft 7 tuple": (DRAFT_7 | array([STRING], additionalItems=INTEGER), [["", 1, 2], ["", ""]]),
    "set": (
        array({"enum": ["a", "b", "c"]}, uniqueItems=True, minItems=1),
        [["c", "a"], ["a", "b", "a"], []],
    ),
    "allOf": (
        {"allOf": [record(["a"], a=INTEGER), record(a={"minimum": 3}, b=NULL)]},
        [{"a": 3, "b": None}, {"a": 2}],
    ),
    "anyOf with siblings": (INTEGER | {"anyOf": [{"maximum": 1}, {"minimum": 9}]}, [1, 5, 9, "a"]),
    "overlapping oneOf": ({"oneOf": [INTEGER, NUMBER | {"minimum": 2}]}, [1, 2.5, 3, 1.5]),
    "oneOf of requirements": (
        record(a=NULL, b=NULL) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{}, {"a": None}, {"b": None}, dict.fromkeys("ab")],
    ),
    "not": (STRING | {"not": {"enum": ["a", "ab"]}}, ["", "a", "ab", "abc"]),
    "not a pattern": (STRING | {"not": {"pattern": r"^\d$"}}, ["1", "٣", "1\n", "12"]),
    "if": (
        record(["k"], k={"enum": [1, 2]}, v={})
        | {"if": record(k={"const": 1}), "then": record(["v"], v=STRING), "else": record(v=NULL)},
        [{"k": 1, "v": ""}, {"k": 1}, {"k": 2}, {"k": 2, "v": None}, {"k": 2, "v": ""}],
    ),
    "dependentRequired": (
        record(a=NULL, b=NULL) | {"dependentRequired": {"a": ["b"]}},
        [{}, {"a": None}, {"b": None}, dict.fromkeys("ab")],
    ),
    "recursion": (
        record(["v"], v=INTEGER, next={"$ref": "#"}),
        [{"v": 1, "next": {"v": 2}}, {"v": 1, "next": {}}],
    ),
    "reference with siblings": (
        {"$defs": {"a/b c": INTEGER}, "$ref": "#/$defs/a~1b%20c", "minimum": 1},
        [0, 1],
    ),
    "ids and anchors": (
        {
            "$id": "https://example.com/a/root",
            "$defs": {"x": {"$id": "x", "$defs": {"y": NULL | {"$anchor": "y"}}}},
        }
        | array({"$ref": "/a/x#y"}),
        [[None], [1]],
    ),
    "two drafts": (array(DRAFT_4 | INTEGER | {"maximum": 3, "exclusiveMaximum": True}), [[2], [3]]),
    "count of words": (
        STRING | {"pattern": r"^(?:\S+\s+){0,99}\S+$"},
        ["a " * 99 + "a", "a " * 100 + "a"],
    ),
    "annotations": (
        INTEGER | {"title": "t", "default": "x", "x-vendor": {"contains": 1}},
        [1, "x"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced(walker, name):
    check(walker, *CASES[name])


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    name: Annotated[str, pydantic.Field(min_length=1, max_length=50)] | None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    since: datetime.datetime
    site: pydantic.HttpUrl
    paid: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    colours: set[Colour]
    scores: dict[Colour, float]
    place: tuple[float, float]


def test_a_pydantic_model_is_enforced(walker):
    common = {"id": uuid.UUID(int=7), "name": "Zoë", "since": "2024-01-02T03:04:05Z"}
    common |= {"paid": "12.50", "site": "https://example.com/a?b=c%20d"}
    common |= {"colours": {"red"}, "scores": {"blue": 0.5}}
    pets = [Cat(kind="cat", lives=9), Dog(friends=[Dog()])]
    owners = [Owner(pet=pet, place=(1, -2.5), **common).model_dump(mode="json") for pet in pets]
    check(
        walker,
        Owner.model_json_schema(),
        [*owners, owners[0] | {"pet": {"kind": "cat", "lives": 0, "friends": 1}}],
    )


@pytest.mark.parametrize(
    ("name", "example", "parse"),
    [
        ("date-time", "2024-12-31T23:59:59.5+01:00", datetime.datetime.fromisoformat),
        ("time", "00:00:00Z", datetime.time.fromisoformat),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", uuid.UUID),
        ("ipv4", "192.168.0.255", pydantic.TypeAdapter(pydantic.IPvAnyAddress).validate_python),
        ("ipv6", "fe80::1:2", pydantic.TypeAdapter(pydantic.IPvAnyAddress).validate_python),
    ],
)
def test_a_format_is_read_by_its_parser(walker, name, example, parse):
    outcome = walker.ask(json.dumps({"format": name}), walks=40, offers=[f'"{example}"', '"x"'])
    assert (outcome.accepted, len(outcome.walked)) == ([True, False], 40)
    for text in outcome.walked:
        parse(json.loads(text))


@pytest.mark.parametrize(
    "name",
    [
        "duration",
        "hostname",
        "uri",
        "uri-reference",
        "uri-template",
        "json-pointer",
        "relative-json-pointer",
    ],
)
def test_a_format_passes_its_checker(walker, name):
    assert name in validator_for({}).format_checker.checkers
    check(walker, STRING | {"format": name}, ["{ "])


def test_the_tag_of_a_union_is_written_although_it_has_a_default(walker):
    union = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    offers = ['{"friends": []}', '{"kind": "dog", "friends": []}']
    assert walker.ask(json.dumps(union.json_schema()), offers=offers).accepted == [False, True]


def test_a_keyword_that_drafts_read_differently_lets_nothing_invalid_through(walker):
    schema = {"$defs": {"x": DRAFT_7}, "type": "array", "not": array(STRING, prefixItems=[{}])}
    assert not is_valid(validator_for(schema), "[1]")
    assert walker.ask(json.dumps(schema), offers=["[1]"]).accepted != [True]


def test_white_space_and_digits_are_bounded(walker):
    value = {"a": [1, {"b": []}]}
    allowed = [json.dumps(value, indent=indent) for indent in (None, 2, 4, "\t")]
    allowed += [json.dumps(value, separators=(",", ":")), "9" * 20, "[\n" + " " * 40 + "]"]
    refused = [
        "[\n\n1]",
        "[  1]",
        "[\n" + " " * 41 + "]",
        " 1",
        "1 ",
        "9" * 21,
        "0." + "1" * 21,
        "1e100",
    ]
    outcome = walker.ask("{}", offers=allowed + refused)
    assert outcome.accepted == [True] * len(allowed) + [False] * len(refused)


@pytest.mark.parametrize(
    "schema", [STRING, STRING | {"maxLength": 9}, STRING | {"pattern": "^[^b]*$"}]
)
def test_a_string_is_valid_json(walker, schema):
    broken = ['"\x01"', '"\n"', r'"\x"', r'"\u12"', r'"\ud83d"', r'"\ude00"', r'"\ud83da"']
    assert (
        walker.ask(json.dumps(schema), offers=[r'"\\"', *broken]).accepted == [True] + [False] * 7
    )


def test_an_object_with_properties_gets_no_others_unasked(walker):
    offers = ["{}", '{"z": 1}']
    assert walker.ask(json.dumps(record()), offers=offers).accepted == [True, False]
    assert walker.ask('{"type": "object"}', offers=offers).accepted == [True, True]


def test_a_listed_name_cannot_come_again_in_another_spelling(walker):
    schema = json.dumps(record(["a"], a=INTEGER) | {"additionalProperties": STRING})
    offers = [f'{{"a": 1, "{name}": ""}}' for name in ("b", "a", r"\u0061")]
    assert walker.ask(schema, offers=offers).accepted == [True, False, False]


UNENFORCEABLE = {
    "uniqueItems": array(STRING, uniqueItems=True),
    "contains": array(STRING, contains={"const": "a"}),
    "unevaluatedItems": {"unevaluatedItems": False},
    "$ref": {"$ref": "https://example.com/schema.json"},
    "$dynamicRef": {"$dynamicRef": "#a"},
    "multipleOf": NUMBER | {"multipleOf": 0.01},
    "pattern": STRING | {"pattern": r"(a)\1"},
    "patternProperties": {"patternProperties": {"(?<=a)b": STRING}},
    "format": STRING | {"format": "regex"},
    "minProperties": {"type": "object", "minProperties": 2},
    "oneOf": {"oneOf": [STRING | {"format": "date"}, STRING | {"format": "time"}]},
    "type": {"type": "dict"},
    "required": STRING | {"required": True},
    "maxLength": STRING | {"maxLength": -1},
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_or_else_dropped(walker, keyword):
    schema = json.dumps(record(["a/b", "n"], **{"a/b": UNENFORCEABLE[keyword], "n": INTEGER}))
    assert walker.ask(schema).error.startswith(f"field: `{keyword}` at #/properties/a~1b ")
    lenient = walker.ask(schema, strict=False, walks=5)
    assert {type(json.loads(text)["n"]) for text in lenient.walked} == {int}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"not": {"pattern": r"\bdrop\b"}}, "b"),
        ({"type": "array", "not": {"contains": {"const": 1}}}, []),
        ({"patternProperties": {r"^\p{L}+$": STRING}, "additionalProperties": False}, {"a": "b"}),
        ({"oneOf": [STRING | {"format": "date"}, STRING | {"format": "time"}, NULL]}, "2020-01-01"),
    ],
    ids=["pattern", "contains", "patternProperties", "oneOf"],
)
def test_dropping_a_keyword_rules_out_no_valid_value(walker, schema, value):
    text = json.dumps(record(["a"], a=schema))
    assert walker.ask(text).error
    assert walker.ask(text, strict=False, offers=[json.dumps({"a": value})]).accepted == [True]


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "at # must be an object or a boolean"),
        ({"name": "n", "schema": STRING}, "`name` at # is not a keyword of JSON Schema"),
        ({"title": "t", "city": "string"}, "`city` at # is not a keyword of JSON Schema"),
        ("false", "at # is unsatisfiable"),
        (
            record(["b"], a=False, b=INTEGER | {"minimum": 2, "maximum": 1}),
            "at #/properties/b is unsatisfiable",
        ),
        (record(["a"], a={"$ref": "#"}), "is unsatisfiable"),
        ({"anyOf": [{"$ref": "#"}, NULL]}, "loop of `$ref`"),
        ({"$ref": "#/$defs/missing"}, "`$ref` at # points to no part"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "`$schema` at # names draft 3"),
        ({"pattern": "^[ab]*a[ab]{30}$"}, "`pattern` at # is too large or complex"),
        (
            record() | {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}},
            "`dependentRequired` at # ",
        ),
        (nested(128), "nested more than 128 deep"),
        ({"properties": dict.fromkeys(map(str, range(10_001)), True)}, "more than 10000 members"),
        ({"enum": [0] * 200_000}, "more than 200000 JSON values"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_a_bad_or_costly_schema_is_refused_with_its_cause(walker, schema, message):
    assert message in walker.ask(schema if isinstance(schema, str) else json.dumps(schema)).error


def test_the_deepest_schema_is_enforced(walker):
    assert walker.ask(nested(127), offers=["[[[]]]", "[[1]]"]).accepted == [True, False]

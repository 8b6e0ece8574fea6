"""Keywords in combinations that nobody would write, judged by jsonschema."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.grammar.pieces.walker import is_valid, validator_for

# Few values of each kind, so that keywords often meet.
NAMES = st.sampled_from(["a", "b", "ab"])
NUMBERS = st.sampled_from([-10, -1.5, 0, 0.1, 1, 2, 2.5, 10, 99])
COUNTS = st.integers(0, 3)
PATTERNS = st.sampled_from(["a", "^a", "b$", "^[ab]*$", r"^\d+$", r"\W", "^.$", "^(?!a)", '"'])
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | NAMES | st.sampled_from(["", "1", "é", "a\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
NAME_LISTS = st.lists(NAMES, max_size=2, unique=True)
PLAIN = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "enum": st.lists(VALUES, min_size=1, max_size=4),
    "const": VALUES,
    "multipleOf": st.sampled_from([0.5, 2, 3]),
    "pattern": PATTERNS,
    "required": NAME_LISTS,
    "uniqueItems": st.booleans(),
    "dependentRequired": st.dictionaries(NAMES, NAME_LISTS, max_size=2),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **{end + what: COUNTS for end in ("min", "max") for what in ("Length", "Items", "Properties")},
}


def some_of(keywords):
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=2).map(dict)


def with_subschemas(inner):
    child = inner | st.just({"$ref": "#"})
    keywords = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=3)),
        **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], child),
        **dict.fromkeys(["not", "propertyNames"], inner),
        "prefixItems": st.lists(child, min_size=1, max_size=2),
        "properties": st.dictionaries(NAMES, child, max_size=3),
        "patternProperties": st.dictionaries(PATTERNS, child, max_size=2),
        "dependentSchemas": st.dictionaries(NAMES, inner, max_size=1),
    }
    condition = st.fixed_dictionaries({"if": inner}, optional={"then": inner, "else": inner})
    return st.builds(dict.__or__, some_of(keywords) | condition, st.just({}) | some_of(PLAIN))


SCHEMAS = with_subschemas(
    st.recursive(some_of(PLAIN) | st.booleans(), with_subschemas, max_leaves=4)
)
DRAFTS = st.sampled_from([{}, {}, {"$schema": "http://json-schema.org/draft-07/schema#"}])


def test_no_random_schema_is_wrongly_accepted(walker):
    enforced = []

    @settings(
        max_examples=250,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.builds(dict.__or__, DRAFTS, SCHEMAS), st.lists(VALUES, max_size=4))
    def check(schema, values):
        offers = [json.dumps(value, ensure_ascii=False) for value in values]
        outcome = walker.ask(json.dumps(schema), walks=8, offers=offers)
        enforced.append(outcome.error is None)
        validator = validator_for(schema)
        let_through = [offer for offer, ok in zip(offers, outcome.accepted, strict=False) if ok]
        assert [
            text for text in outcome.walked + let_through if not is_valid(validator, text)
        ] == []

    check()
    assert sum(enforced) > len(enforced) / 2

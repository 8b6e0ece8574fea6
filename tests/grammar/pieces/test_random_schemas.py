"""Keywords in combinations that nobody would write, judged by jsonschema."""

import json

import pytest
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


def some_of(keywords):
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=2).map(dict)


def schemas_of(keywords):
    """Combinations of schemas with these keywords, which are all about one type."""
    plain = some_of(keywords | {"type": TYPES, "enum": st.lists(VALUES, min_size=1, max_size=4)})

    def combined(inner):
        lists = dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=2, max_size=3))
        condition = st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner})
        combination = some_of(lists) | st.fixed_dictionaries({"not": inner}) | condition
        return st.builds(dict.__or__, st.just({}) | plain, combination)

    return plain | combined(plain) | combined(plain | combined(plain))


STRINGS = schemas_of(
    {"pattern": PATTERNS, "minLength": COUNTS, "maxLength": COUNTS, "const": NAMES}
)
BOUNDS = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS)
SCALARS = STRINGS | schemas_of(
    BOUNDS | {"multipleOf": st.sampled_from([0.5, 2, 3]), "const": NUMBERS}
)
CHILDREN = SCALARS | st.booleans() | st.just({"$ref": "#"})
ARRAYS = schemas_of(
    {
        "items": CHILDREN,
        "prefixItems": st.lists(CHILDREN, min_size=1, max_size=2),
        "uniqueItems": st.booleans(),
        **dict.fromkeys(["minItems", "maxItems"], COUNTS),
    }
)
OBJECTS = schemas_of(
    {
        "properties": st.dictionaries(NAMES, CHILDREN, max_size=2),
        "patternProperties": st.dictionaries(PATTERNS, CHILDREN, max_size=2),
        "propertyNames": STRINGS,
        "required": NAME_LISTS,
        "dependentRequired": st.dictionaries(NAMES, NAME_LISTS, max_size=2),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], CHILDREN),
        **dict.fromkeys(["minProperties", "maxProperties"], COUNTS),
    }
)
DRAFTS = st.sampled_from([{}, {}, {"$schema": "http://json-schema.org/draft-07/schema#"}])


@pytest.mark.parametrize("schemas", [SCALARS, ARRAYS, OBJECTS], ids=["scalar", "array", "object"])
def test_no_random_schema_is_wrongly_accepted(walker, schemas):
    enforced = []

    @settings(
        max_examples=120,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.builds(dict.__or__, DRAFTS, schemas), st.lists(VALUES, max_size=4))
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

"""A tool's arguments in Qwen's XML and in Gemma's notation, read back here and then validated."""

import json
import re

import pytest

from tests.grammar.pieces.walker import GEMMA, QWEN_XML, is_valid, validator_for

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 2, "maxLength": 8},
        "unit": {"enum": ["c", "f"]},
        "maybe": {"type": ["string", "null"], "pattern": "^[a-zN]+$"},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 3}},
        "inner": {"properties": {"on": {"type": "boolean"}, "s": {"type": "string"}}},
    },
    "required": ["text"],
}
WORDS = {"None": "null", "True": "true", "False": "false"}


def xml(**arguments):
    return "".join(
        f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in arguments.items()
    )


def json_of_xml(text):
    arguments = dict(re.findall(r"<parameter=(\w+)>\n(.*?)\n</parameter>\n", text, re.DOTALL))
    assert xml(**arguments) == text
    for name, value in arguments.items():
        if name in ("sizes", "inner") or (name == "maybe" and value in ("null", "None")):
            arguments[name] = json.loads(WORDS.get(value, value))
    return json.dumps(arguments)


def json_of_gemma(text):
    parts = text.split("<escape>")
    parts[::2] = (re.sub(r"(\w+):", r'"\1":', each).replace("None", "null") for each in parts[::2])
    parts[1::2] = map(json.dumps, parts[1::2])
    return "".join(parts)


@pytest.mark.parametrize(("style", "to_json"), [(QWEN_XML, json_of_xml), (GEMMA, json_of_gemma)])
def test_what_can_be_written_is_valid(walker, style, to_json):
    walked = walker.ask(json.dumps(SCHEMA), style=style, walks=100).walked
    assert {name for text in walked for name in json.loads(to_json(text))} == set(
        SCHEMA["properties"]
    )
    assert [text for text in walked if not is_valid(validator_for(SCHEMA), to_json(text))] == []


def test_xml_strings_are_raw_and_other_values_are_json(walker):
    offers = {
        xml(text='"a"\n<b>\\', short="a\nb", unit="c", maybe="None", sizes="[3, 4]"): True,
        xml(text="", inner='{"on": true, "s": "a\\n"}'): True,
        xml(text="a</parameter>b"): False,
        xml(text="", short="123456789"): False,
        xml(text="", unit='"c"'): False,
        xml(text="", sizes="[2]"): False,
        xml(unit="c"): False,
    }
    outcome = walker.ask(json.dumps(SCHEMA), style=QWEN_XML, offers=offers)
    assert dict(zip(offers, outcome.accepted, strict=True)) == offers


def test_an_xml_string_cannot_pass_for_a_number_that_is_not_allowed(walker):
    schema = {"properties": {"a": {"type": ["string", "integer"], "minimum": 5}}}
    offers = [xml(a=text) for text in ("5", "3 cats", "3", " 3")]
    outcome = walker.ask(json.dumps(schema), style=QWEN_XML, offers=offers)
    assert outcome.accepted == [True, True, False, False]


def test_gemma_has_bare_names_and_raw_strings(walker):
    offers = {
        '{text:<escape>"a"\n<b><escape>,maybe:None,sizes:[3,4],inner:{on:true}}': True,
        '{text:"a"}': False,
        "{text:<escape>a<escape>b<escape>}": False,
        "{text:<escape><escape>,sizes:[2]}": False,
        "{}": False,
    }
    outcome = walker.ask(json.dumps(SCHEMA), style=GEMMA, offers=offers)
    assert dict(zip(offers, outcome.accepted, strict=True)) == offers


def test_a_string_that_must_not_be_empty_can_hold_markup(walker):
    schema = json.dumps({"properties": {"a": {"type": "string", "minLength": 1}}})
    offers = [f"{{a:<escape>{text}<escape>}}" for text in ("a < b", "a" * 700, "")]
    assert walker.ask(schema, style=GEMMA, offers=offers).accepted == [True, True, False]

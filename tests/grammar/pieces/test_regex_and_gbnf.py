"""A regex's grammar against Python's `re`, and GBNF against regexes for the same texts."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.grammar.pieces.walker import EBNF, REGEX

SHORT_TEXTS = ["".join(each) for n in range(5) for each in itertools.product("ab1", repeat=n)]


def check(walker, text, kind, regex, offers):
    outcome = walker.ask(text, kind, walks=8, offers=offers)
    matching = [offer for offer in offers if re.fullmatch(regex, offer)]
    if outcome.error:
        assert (outcome.error, matching) == ("field: no text matches the regex", [])
    assert list(itertools.compress(offers, outcome.accepted)) == matching
    assert [each for each in outcome.walked if not re.fullmatch(regex, each)] == []


def combined(inner):
    quantifiers = st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    return st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, quantifiers),
        st.builds("(?{}{})".format, st.sampled_from("=!"), inner),
    )


ATOMS = ["a", "b", "1", ".", "[ab]", "[^a]", r"\d", r"\D", r"\w", r"[^\W\d]", r"\S", "^", "$", ""]


def test_a_random_regex_matches_what_python_matches(walker):
    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(st.recursive(st.sampled_from(ATOMS), combined, max_leaves=6))
    def check_one(regex):
        check(walker, regex, REGEX, regex, SHORT_TEXTS)

    check_one()


@pytest.mark.parametrize(
    ("regex", "offers"),
    [
        (r"\x41\u00e9\t[\]\-^]", ["Aé\t]", "Aé\t-", "Aé\t^", "Aé\t\\"]),
        (r'"[α-ω😀-😎]{2}"', ['"α😎"', '"αa"', '"α😏"']),
        (r"(?P<n>a{b)|x{", ["a{b", "x{", "a"]),
        (r"a{200}", ["a" * 199, "a" * 200, "a" * 201]),
        (r"[\s\S]\x00", ["\n\0", "\u00a0\0", "a"]),
    ],
)
def test_a_regex_is_read_as_python_reads_it(walker, regex, offers):
    check(walker, regex, REGEX, regex, offers)


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        (r"(a)\1", "a backreference is not supported"),
        (r"(?<=a)b", "lookbehind is not supported"),
        (r"(?i)a", "inline flag"),
        (r"\bcat", "word boundary"),
        (r"\p{L}", "Unicode property"),
        (r"a++", "possessive"),
        (r"[[:alpha:]]", "POSIX class"),
        (r"a{,3}", "{,n}"),
        (r"a{3,2}", "out of order"),
        (r"ab(c", "a group is not closed, near character 4"),
        (r"*", "nothing to repeat"),
        (r"a^b", "no text matches"),
        (r"(a{1000}){1000}", "too large or complex"),
        ("(" * 65 + ")" * 65, "nested more than 64 deep"),
    ],
    ids=lambda each: each[:20],
)
def test_a_regex_that_cannot_be_enforced_is_refused_by_name(walker, regex, message):
    assert message in walker.ask(regex, REGEX).error


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        ('root ::= "a"+ ("b" | [0-9])? # A comment.', "a+[b0-9]?"),
        ('root ::= pair{1,2}\n  | "1"\npair ::= (\n  [^b] .\n)', r"([^b][\s\S]){1,2}|1"),
        ('# A comment.\rroot ::= "a"', "a"),
        ('root ::= root "a" | "b" |', "b?a*"),
        ('root ::= "\\x61b" [\\u0031]*', "ab1*"),
        ('root ::= "a" | "b" loop | loop* "1"\nloop ::= "b" loop', "a|1"),
        ('root ::= Token ("a")\nToken ::= true\ntrue ::= "b"?{2,}', "b*a"),
    ],
)
def test_a_grammar_matches_what_its_regex_does(walker, grammar, regex):
    check(walker, grammar, EBNF, regex, SHORT_TEXTS)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start ::= "a"', "the grammar has no rule named `root`"),
        ('root ::= a\n\na ::= b "x"', "line 3: the rule `b` is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2: the rule `root` is defined twice"),
        ('root ::= "a\n"', "line 1: a literal is not closed"),
        ('\nroot ::= ("a"\nb ::= "b"', "line 2: a group is not closed"),
        (r"root ::= [\d]", "line 1: a class has an unknown escape"),
        ('root ::= "a" root', "line 1: no text can finish the rule `root`"),
        ("root ::= Token(1)", "line 1: the rule `1` is not defined"),
        ("root ::= <think>", "line 1: a token in angle brackets is not supported"),
        ('root[max_tokens=1] ::= "a"', "line 1: expected a rule"),
        ("root ::= " + "(" * 65 + ")" * 65, "line 1: groups are nested more than 64 deep"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_grammar_is_refused_with_its_line(walker, grammar, message):
    assert walker.ask(grammar, EBNF).error.startswith(f"field: {message}")

"""Cistern's ids and text equal the `tokenizers` library's, on the same tokenizer.json."""

import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.scheduler.text.tokenizer.texts import MARKERS, generate_texts

LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_REGEX = LLAMA3_REGEX.replace(r"\p{N}{1,3}", r"\p{N}")
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]

# No other plane has any character but those for private use.
CODE_POINTS = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE1000), 0x10FFFD]


def to_bytes(add_prefix_space=False):
    return pre.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)


def split_then_bytes(regex):
    return pre.Sequence([pre.Split(Regex(regex), "isolated"), to_bytes()])


def train(pre_tokenizer, normalizer=None, vocab_size=3000, **settings):
    tokenizer = Tokenizer(models.BPE(**settings))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(generate_texts(0, 1500), trainer)
    return tokenizer


@pytest.fixture(scope="module")
def styles(hub_file):
    """styles(name) is the text of a tokenizer.json."""
    qwen2 = train(split_then_bytes(QWEN2_REGEX), norm.NFC())
    qwen2.add_special_tokens(MARKERS)
    qwen2.add_tokens([AddedToken("<tool>", normalized=False)])
    qwen2.post_processor = processors.ByteLevel(trim_offsets=False)

    llama3 = train(split_then_bytes(LLAMA3_REGEX), ignore_merges=True)
    llama3.add_special_tokens(MARKERS)
    bos = ("<|begin_of_text|>", llama3.token_to_id("<|begin_of_text|>"))
    template = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    llama3.post_processor = processors.Sequence([processors.ByteLevel(), template])
    llama3 = json.loads(llama3.to_str())
    del llama3["model"]["merges"][::10]  # Leaves tokens that only `ignore_merges` reaches.

    trained = {"qwen2": qwen2.to_str(), "llama3": json.dumps(llama3)}
    repos = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
    return lambda name: trained.get(name) or hub_file(repos[name], "tokenizer.json").read_text()


@pytest.fixture(scope="module")
def plain_json():
    return train(to_bytes(), vocab_size=1200).to_str()


@pytest.fixture
def plain(plain_json):
    """Trained without cutting words, so that a cut in the wrong place changes the ids."""
    return Tokenizer.from_str(plain_json)


STYLES = pytest.mark.parametrize("style", ["smollm2", "gpt2", "qwen2", "llama3"])


@STYLES
def test_generated_text(styles, style, check):
    check(styles(style), generate_texts(2, 2000))


@STYLES
def test_literal_markers_are_encoded_as_text(styles, style, check):
    check(styles(style), literal=True)


@STYLES
def test_any_ids_decode_alike(styles, style, ask):
    file = styles(style)
    reference = Tokenizer.from_str(file)
    rng = random.Random(3)
    pools = [range(300), range(reference.get_vocab_size() + 50)]
    lists = [[rng.choice(pool) for _ in range(12)] for pool in pools * 500]
    answers = ask(file, [{"decode": ids, "skip_special_tokens": False} for ids in lists])
    assert answers == reference.decode_batch(lists, skip_special_tokens=False)


@pytest.mark.parametrize("style", ["smollm2", "qwen2"])
def test_200000_of_one_character(styles, style, check):
    runs = [character * 200_000 for character in " \na😀"]
    check(styles(style), [*runs, runs[0] + "x", "a" + "\u0301\u0316" * 100_000])


NORMALIZERS = {
    "nfc": norm.NFC(),
    "nfd": norm.NFD(),
    "nfkc": norm.NFKC(),
    "nfkd": norm.NFKD(),
    "lowercase": norm.Lowercase(),
    "strip_accents": norm.StripAccents(),
    "strip": norm.Strip(),
    "strip_left": norm.Strip(left=True, right=False),
    "strip_right": norm.Strip(left=False, right=True),
    "prepend": norm.Prepend("▁"),
    "replace_string": norm.Replace(".", "(dot)"),
    "replace_regex": norm.Replace(Regex(r"\s{2,}"), " "),
    "sequence": norm.Sequence([norm.NFKD(), norm.StripAccents(), norm.Strip(), norm.Prepend("_")]),
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizer(plain, name, check):
    plain.normalizer = NORMALIZERS[name]
    plain.add_special_tokens(MARKERS)
    check(plain.to_str())


CUTTERS = {
    "digits": pre.Digits(individual_digits=False),
    "each_digit": pre.Digits(individual_digits=True),
    "whitespace": pre.Whitespace(),
    "whitespace_split": pre.WhitespaceSplit(),
    "string": pre.Split(".", "merged_with_next"),
    **{f"punctuation_{behavior}": pre.Punctuation(behavior) for behavior in BEHAVIORS},
    **{
        f"{behavior}_{regex}_{invert}": pre.Split(Regex(regex), behavior, invert=invert)
        for behavior in BEHAVIORS
        for regex in [r"\s|-", r"\d*"]
        for invert in [False, True]
    },
    **{
        regex: pre.Split(Regex(regex), "isolated")
        for regex in [
            r" ?[^(\s|[.,!?…。，、।۔،])]+",
            r"[一-龥぀-ゟ゠-ヿ]+|[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+",
            r"^\s|\s+$",
            r"\b",
            r"\B.",
            r"[]^-]|\v|\u00e9|\x{df}|\p{^L}{,2}",
            r"\p{Lu}\p{Ll}*|[\S\n]{3}",
        ]
    },
}


@pytest.mark.parametrize("name", CUTTERS)
def test_pre_tokenizer(plain, name, check):
    plain.pre_tokenizer = pre.Sequence([CUTTERS[name], to_bytes(add_prefix_space=True)])
    check(plain.to_str())


def test_steps_after_byte_level_see_its_spelling(plain, check):
    plain.pre_tokenizer = pre.Sequence([pre.ByteLevel(), pre.Digits(), pre.Split("Ġ", "isolated")])
    check(plain.to_str())


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("flag", ["normalized", "lstrip", "rstrip", "single_word"])
def test_added_tokens(plain, flag, special, check):
    plain.normalizer = norm.Lowercase()
    settings = {"normalized": False, "special": special, flag: True}
    contents = ["<tool>", "<tool>s", "the", "é", "中文", "  ", "--", *MARKERS]
    plain.add_tokens([AddedToken(content, **settings) for content in contents])
    check(plain.to_str(), generate_texts(4, 500))


@pytest.mark.parametrize(
    "processor",
    [
        processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
        processors.TemplateProcessing(
            "a $A b a", special_tokens=[("a", 1), {"id": "b", "ids": [2, 3], "tokens": ["x", "y"]}]
        ),
    ],
    ids=["roberta", "bert", "template"],
)
def test_post_processor(plain, processor, check):
    plain.post_processor = processor
    check(plain.to_str(), ["", "", "one", "two"])


@pytest.mark.parametrize(("unknown", "fuse"), [(None, False), ("?", False), ("?", True)])
def test_bytes_missing_from_the_vocabulary(plain_json, unknown, fuse, check):
    file = json.loads(plain_json)
    model = file["model"]
    missing = set("Ġeð")
    model["vocab"] = {token: id for token, id in model["vocab"].items() if not missing & set(token)}
    model["merges"] = [" ".join(m) for m in model["merges"] if not missing & set("".join(m))]
    model.update(unk_token=unknown, fuse_unk=fuse)
    check(json.dumps(file))


def every_character(context):
    """Texts in which each code point stands once in `context`."""
    return [
        "".join(context.format(chr(code)) for code in CODE_POINTS[start : start + 20_000])
        for start in range(0, len(CODE_POINTS), 20_000)
    ]


def assert_same_texts(answers, expected):
    for ours, theirs in zip(answers, expected):
        assert isinstance(ours, str), ours
        if ours != theirs:
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), len(ours))
            near = slice(max(at - 3, 0), at + 5)
            pytest.fail(f"ours {ours[near]!a}, theirs {theirs[near]!a}")


CLASSES = [r"\s", r"\S", r"[^\S]", r"\d", r"\w", r"[\w]", r"\p{Han}", r"\P{L}"] + [
    rf"\p{{{category}}}" for category in ["L", "Lu", "Ll", "Lm", "Lo", "M", "N", "P", "S"]
]
OVER_EVERY_CHARACTER = {
    # The marks around a character show its combining class.
    "nfc": (norm.NFC(), "a\u0345{}\u0334"),
    "nfkc": (norm.NFKC(), "{}"),
    "nfkd": (norm.NFKD(), "{} "),
    "lowercase": (norm.Lowercase(), "{}"),
    "strip_accents": (norm.StripAccents(), "{}"),
    **{regex: (norm.Replace(Regex(regex + "+"), ""), "{}") for regex in CLASSES},
}


@pytest.mark.parametrize("name", OVER_EVERY_CHARACTER)
def test_normalizer_or_class_over_every_character(plain, name, ask):
    plain.normalizer, context = OVER_EVERY_CHARACTER[name]
    texts = every_character(context)
    answers = ask(plain.to_str(), [{"round_trip": text} for text in texts])
    assert_same_texts(answers, map(plain.normalizer.normalize_str, texts))


@pytest.mark.parametrize(
    "name", ["digits", "whitespace", "whitespace_split", "punctuation_removed"]
)
def test_pre_tokenizer_over_every_character(plain, name, ask):
    cutter = CUTTERS[name]
    plain.pre_tokenizer = pre.Sequence([cutter, to_bytes(add_prefix_space=True)])
    texts = every_character("{}")
    answers = ask(plain.to_str(), [{"round_trip": text} for text in texts])
    pieces = (cutter.pre_tokenize_str(text) for text in texts)
    spaced = ("".join(" " + piece.removeprefix(" ") for piece, _ in text) for text in pieces)
    assert_same_texts(answers, spaced)

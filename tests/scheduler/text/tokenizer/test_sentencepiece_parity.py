"""With SentencePiece-style files, Cistern's ids and text equal those of the file's own library."""

import json
import random
import subprocess

import pytest
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders
from tokenizers import pre_tokenizers as pre

from tests.scheduler.text.tokenizer.sentencepiece_models import (
    BASIC,
    RESERVED,
    UNUSED,
    VOCAB_SIZE,
    WORDS,
    added,
    as_json,
    baichuan2_files,
    internlm2_files,
    python_tokenizer,
    train,
    write_model,
)
from tests.scheduler.text.tokenizer.texts import generate_texts

SPACES = ["▁", "▁▁", " ", " --", "<0x41>", *WORDS.split()[:5]]
RUNS = [*(unit * 200_000 for unit in " a😀"), "the " * 180_000]  # Marked, the last is over 1 MiB.


def texts_with(*markers, count=600):
    return [WORDS, *generate_texts(5, count, [*markers, *SPACES] * 3)]


def edited(model, change):
    proto = ModelProto.FromString(model)
    change(proto)
    return proto.SerializeToString()


def tie_scores(proto):
    """As in Baichuan 2, whose scores are not in the order of its ids either."""
    rng = random.Random(0)
    for piece in proto.pieces:
        piece.score = rng.randrange(20)


@pytest.mark.parametrize(
    "style", ["llama2", "early_llama2", "mistral", "phi3", "gemma3", "internlm2"]
)
def test_json_styles(style, check):
    file = as_json(train(), style).to_str()
    # `tokenizers` fails to skip a special token that normalizing changes.
    may_skip = style != "early_llama2"
    check(file, texts_with(*BASIC, *RESERVED), may_skip=may_skip)
    check(file, texts_with(*BASIC, count=100), literal=True, may_skip=may_skip)


def test_json_on_long_runs(check):
    check(as_json(train(), "mistral").to_str(), RUNS)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(scheme, split, check):
    tokenizer = as_json(train(split_by_whitespace=False), "mistral")
    metaspace = pre.Metaspace(prepend_scheme=scheme, split=split)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(), metaspace])
    check(tokenizer.to_str(), texts_with(*BASIC, count=300))


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_metaspace_decoder(scheme, check):
    tokenizer = as_json(train(), "mistral")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    check(tokenizer.to_str(), [WORDS, WORDS, " the", "the  <s> cat 😀"])


@pytest.mark.parametrize("byte_fallback", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"fuse_unk": False}, {"unk_token": None}, {"ignore_merges": True}]
)
def test_json_characters_with_no_token(settings, byte_fallback, check):
    file = json.loads(as_json(train(), "llama2").to_str())
    file["model"] |= settings | {"byte_fallback": byte_fallback}
    file["model"]["vocab"]["gone"] = file["model"]["vocab"].pop("<0xF0>")
    check(json.dumps(file), ["gone", *texts_with(count=200)])


MODELS = {
    "llama": train,
    "no_dummy_prefix": lambda: train(add_dummy_prefix=False),
    "pieces_across_spaces": lambda: train(split_by_whitespace=False),
    "no_byte_fallback": lambda: train(byte_fallback=False),
    "tied_scores": lambda: edited(train(), tie_scores),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_alone(name, tmp_path, compare):
    model = MODELS[name]()
    reference = SentencePieceProcessor(model_proto=model)
    cases = []
    for text in texts_with(*RESERVED, *UNUSED) + (RUNS if name == "llama" else []):
        ids = reference.encode(text)
        cases.append(({"encode": text}, ids))
        if reference.unk_id() not in ids:
            cases.append(({"decode": ids, "skip_special_tokens": True}, reference.decode(ids)))
    compare(write_model(tmp_path, model), cases)


OLD_FILES = {
    "tokenizer_config": {"add_eos_token": True, "eos_token": "</s>"},
    "added_tokens": {"<tool>": VOCAB_SIZE, "<|im_end|>": VOCAB_SIZE + 1},
    "special_tokens_map": {"eos_token": "<|im_end|>", "pad_token": "<|im_start|>"},
}
STRIPPING_FILES = {
    "tokenizer_config": {
        "tokenizer_class": "LlamaTokenizer",
        "added_tokens_decoder": {
            2: added("</s>", rstrip=True),
            VOCAB_SIZE: added("<tool>", special=False, lstrip=True),
        },
        "additional_special_tokens": ["<|im_end|>"],
    },
    "added_tokens": {"<|im_start|>": VOCAB_SIZE},  # It is not read.
}
SINGLE_WORDS = {id: added(text, single_word=True) for id, text in enumerate(BASIC)}
FOLDERS = {
    "baichuan2_saved_again": (
        {"add_dummy_prefix": False},
        {"tokenizer_config": {"added_tokens_decoder": SINGLE_WORDS}},
    ),
    "baichuan2": ({"add_dummy_prefix": False}, baichuan2_files()),
    "internlm2": ({"add_dummy_prefix": False}, internlm2_files()),
    "no_settings": ({}, {"tokenizer_config": {}}),
    "old_files": ({}, OLD_FILES),
    "stripping": ({}, STRIPPING_FILES),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_model_with_its_python_class(name, tmp_path, compare):
    settings, files = FOLDERS[name]
    reference = python_tokenizer(write_model(tmp_path, train(**settings), **files))
    markers = [*BASIC, *RESERVED, " </s> ", "<|im_start|>", "<|im_end|>", "<tool>"]
    # Python alone takes U+001C for white space.
    texts = [text.replace("\x1c", "") for text in texts_with(*markers, count=1000)]
    cases = [
        ({"encode": text, "add_special_tokens": add}, reference.encode(text, None, add))
        for text, add in zip(texts, [True, False] * len(texts))
    ]
    compare(tmp_path, cases)


@pytest.mark.parametrize("settings", [{"legacy": False}, {"add_prefix_space": False}])
def test_llamas_class_may_leave_out_the_prefix(settings, tmp_path, compare):
    from transformers import LlamaTokenizer

    config = {"tokenizer_class": "LlamaTokenizer", **settings}
    write_model(tmp_path, train(user_defined_symbols=()), tokenizer_config=config)
    reference = LlamaTokenizer.from_pretrained(tmp_path)
    texts = ["the cat</s>the cat", "<s>the</s> cat"]
    compare(tmp_path, [({"encode": text}, reference.encode(text, None, False)) for text in texts])


@pytest.mark.parametrize(
    ("files", "text"),
    [(baichuan2_files(), RESERVED[1]), (internlm2_files(), f"<|im_end|>{UNUSED[0]}")],
)
def test_no_spelling_of_a_marker_is_the_marker_in_literal_text(files, text, tmp_path, ask):
    write_model(tmp_path, train(add_dummy_prefix=False), **files)
    (ids,) = ask(tmp_path, [{"encode": text, "literal": True}])
    assert min(ids) > 6
    assert ask(tmp_path, [{"decode": ids, "skip_special_tokens": True}]) == [text]


def mark_unused(proto):
    proto.pieces[500].type = ModelProto.SentencePiece.UNUSED


def drop_a_letter(proto):
    proto.pieces.remove(next(piece for piece in proto.pieces if piece.piece == "t"))


REFUSED = {
    "model_type other than BPE": lambda: train(model_type="unigram"),
    "normalization rule other than identity": lambda: train(normalization_rule_name="nmt_nfkc"),
    "remove_extra_whitespaces": lambda: train(remove_extra_whitespaces=True),
    "treat_whitespace_as_suffix": lambda: train(treat_whitespace_as_suffix=True),
    "piece 500 has type UNUSED": lambda: edited(train(), mark_unused),
    "a character that is not a piece": lambda: edited(train(), drop_a_letter),
    "not a piece for every byte": lambda: edited(train(), lambda proto: proto.pieces.pop(99)),
    "cut short": lambda: train()[:-1],
    "cut short, or": lambda: edited(train(), lambda proto: proto.ClearField("normalizer_spec")),
    "not a SentencePiece model": lambda: b"IQ== 0\nIg== 1\n",  # As Llama 3 has under this name.
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.fixture
def refusal(build_dir, tmp_path):
    def run(model, **files):
        command = [build_dir / "test-bin/tokenizer_driver", write_model(tmp_path, model, **files)]
        result = subprocess.run(command, input="", capture_output=True, text=True)
        assert result.returncode == 1 and f"{tmp_path}/tokenizer.model: " in result.stderr
        return result.stderr

    return run


@pytest.mark.parametrize("cause", REFUSED)
def test_other_models_are_refused_by_name(cause, refusal):
    assert cause in refusal(REFUSED[cause]())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer_class": "ChatGLMTokenizer"}, '"ChatGLMTokenizer" is not supported (supported'),
        ({"add_bos_token": "yes"}, "tokenizer_config.add_bos_token must be true or false"),
        ({"added_tokens_decoder": {"x": "y"}}, "added_tokens_decoder must have token ids"),
        ({"eos_token": 2}, "tokenizer_config.eos_token"),
    ],
)
def test_bad_settings_are_refused_by_name(config, cause, refusal):
    assert cause in refusal(train(), tokenizer_config=config)

"""A tokenizer that was converted to GGUF gives the ids and text of its original's own library."""

import json
import subprocess

import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.e2e.gguf_models import GgufModel
from tests.scheduler.text.tokenizer import sentencepiece_models as spm
from tests.scheduler.text.tokenizer.texts import MARKERS, generate_texts

# The regexes are put together from their parts here, and written out whole in Cistern's table.
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def words(digits):
    return rf"{ENDINGS}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_words(ending, digits):
    return (
        rf"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    )


DEEPSEEK3_WORDS = (
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
)
SPLITS = {
    "llama-bpe": [words(r"\p{N}{1,3}")],
    "dbrx": [words(r"\p{N}{1,3}")],
    "qwen2": [words(r"\p{N}")],
    "tekken": [cased_words("", r"\p{N}")],
    "gpt-4o": [cased_words(ENDINGS + "?", r"\p{N}{1,3}")],
    "poro-chat": [r" ?[^(\s|[.,!?…。，、।۔،])]+"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"],
    "deepseek-v3": [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK3_WORDS],
}
LIKE_LLAMA3 = ("llama-bpe", "tekken")  # These add BOS, and take a word that is a token whole.


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def converted(tokenizer, model, **keys):
    """The keys that llama.cpp's converter makes of a tokenizer.json, with some padding."""
    file = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    types = [TokenType.BYTE if token[:3] == "<0x" else TokenType.NORMAL for token in tokens]
    for added in file["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    tokens += [f"[PAD{len(tokens)}]", f"[PAD{len(tokens) + 1}]"]
    types += [TokenType.UNUSED, TokenType.USER_DEFINED]
    if model == "gpt2":
        keys["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    else:
        keys["scores"] = [-1000.0] * len(tokens)
    return ggml(model=model, tokens=tokens, token_type=list(map(int, types)), **keys)


def converted_pieces(model, **keys):
    """The same for a tokenizer.model, whose user-defined pieces become normal ones."""
    pieces = ModelProto.FromString(model).pieces
    return ggml(
        model="llama",
        tokens=[piece.piece for piece in pieces],
        scores=[piece.score for piece in pieces],
        token_type=[1 if piece.type == piece.USER_DEFINED else piece.type for piece in pieces],
        **keys,
    )


@pytest.fixture
def write(tmp_path):
    def run(keys, architecture="llama"):
        model = GgufModel(architecture, {}, {}, {}).changed(other_keys=keys)
        return model.write(tmp_path / "model.gguf")

    return run


@pytest.fixture
def check_gguf(check):
    return lambda reference, file, texts, **options: check(
        reference.to_str(), texts, converted=file, **options
    )


@pytest.fixture(scope="module")
def uncut_json():
    """Trained without cutting words, so that a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(generate_texts(0, 1000, markers=[]), trainer)
    file = json.loads(tokenizer.to_str())
    del file["model"]["merges"][::10]  # Leaves tokens that only `ignore_merges` reaches.
    return json.dumps(file)


@pytest.fixture
def original(uncut_json):
    def make(style):
        tokenizer = Tokenizer.from_str(uncut_json)
        splits = [pre.Split(Regex(regex), "isolated") for regex in SPLITS[style]]
        tokenizer.pre_tokenizer = pre.Sequence([*splits, tokenizer.pre_tokenizer])
        tokenizer.add_special_tokens(MARKERS)
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<TOOL>", "    ")])
        bos = (MARKERS[3], tokenizer.token_to_id(MARKERS[3]))
        if style == "qwen2":
            tokenizer.normalizer = norm.NFC()
        if style in LIKE_LLAMA3:
            tokenizer.model.ignore_merges = True
            tokenizer.post_processor = processors.TemplateProcessing(
                f"{bos[0]} $A", special_tokens=[bos]
            )
        return tokenizer, converted(tokenizer, "gpt2", pre=style, bos_token_id=bos[1])

    return make


@pytest.mark.parametrize("style", SPLITS)
def test_byte_level_style(original, write, check_gguf, style):
    reference, keys = original(style)
    file, padding = write(keys), keys["tokenizer.ggml.tokens"][-1]
    check_gguf(reference, file, generate_texts(7, 400, [*MARKERS, padding]))
    check_gguf(reference, file, generate_texts(8, 50), literal=True)


@pytest.mark.parametrize(
    ("repository", "style"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_published_tokenizer(hub_file, write, check_gguf, repository, style):
    reference = Tokenizer.from_file(str(hub_file(repository, "tokenizer.json")))
    check_gguf(reference, write(converted(reference, "gpt2", pre=style)), generate_texts(9, 400))


def test_an_old_qwen2_file_needs_no_style(original, write, check_gguf):
    reference, keys = original("qwen2")
    check_gguf(reference, write(keys | ggml(pre=None), "qwen2"), generate_texts(7, 100))


def test_the_files_settings_overrule_the_style(original, write, check_gguf):
    reference, keys = original("llama-bpe")
    eos = (MARKERS[0], reference.token_to_id(MARKERS[0]))
    reference.post_processor = processors.TemplateProcessing(f"$A {eos[0]}", special_tokens=[eos])
    reference.normalizer = norm.NFC()
    keys |= ggml(add_bos_token=False, add_eos_token=True, eos_token_id=eos[1])
    check_gguf(reference, write(keys | {"tokenizer.ggml.normalizer.nfc": True}), None)


@pytest.mark.parametrize("style", ["llama-bpe", "dbrx"])
def test_merging_cannot_make_a_special_token(original, write, ask, style):
    reference, keys = original(style)
    special = reference.token_to_id("the")
    assert reference.encode("the", add_special_tokens=False).ids == [special]
    keys["tokenizer.ggml.token_type"][special] = int(TokenType.CONTROL)
    written, quoted = ask(write(keys), [{"encode": "the"}, {"encode": "the", "literal": True}])
    assert written == [special]
    assert special not in quoted and reference.decode(quoted) == "the"


def test_an_end_of_turn_is_special_whatever_its_type(original, write, check_gguf):
    reference, keys = original("qwen2")
    keys["tokenizer.ggml.token_type"][reference.token_to_id("<|im_end|>")] = int(TokenType.NORMAL)
    file = write(keys)
    for literal in (False, True):
        check_gguf(reference, file, ["a<|im_end|>b"], literal=literal)


def piece_texts(*markers):
    spaces = ["▁", " ", " --", "<0x41>", *spm.WORDS.split()[:5]]
    return [spm.WORDS, *generate_texts(5, 400, [*markers, *spaces] * 3)]


@pytest.mark.parametrize(
    ("settings", "keys"),
    [({}, {}), ({"add_dummy_prefix": False}, {"add_space_prefix": False})],
    ids=["space before", "no space before"],
)
def test_sentencepiece(write, compare, settings, keys):
    model = spm.train(**settings)
    reference = SentencePieceProcessor(model_proto=model)
    cases = []
    for text in piece_texts(*spm.RESERVED):
        ids = reference.encode(text)
        cases += [
            ({"encode": text, "add_special_tokens": True}, [reference.bos_id(), *ids]),
            ({"decode": ids, "skip_special_tokens": False}, reference.decode(ids)),
        ]
    compare(write(converted_pieces(model, **keys)), cases)


@pytest.mark.parametrize(("size", "adds_space"), [(64_000, True), (125_696, False)])
def test_only_the_first_baichuan_puts_a_space_before_a_text(write, compare, size, adds_space):
    model = spm.train(add_dummy_prefix=adds_space)
    keys = converted_pieces(model)
    padding = range(len(keys["tokenizer.ggml.tokens"]), size)
    keys["tokenizer.ggml.tokens"] += [f"[PAD{id}]" for id in padding]
    keys["tokenizer.ggml.scores"] += [0.0] * len(padding)
    keys["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED)] * len(padding)
    ids = SentencePieceProcessor(model_proto=model).encode(spm.WORDS)
    compare(write(keys, "baichuan"), [({"encode": spm.WORDS}, ids)])


def test_sentencepiece_without_byte_fallback(write, compare):
    model = spm.train(byte_fallback=False)
    reference = SentencePieceProcessor(model_proto=model)
    cases = [({"encode": text}, reference.encode(text)) for text in piece_texts()]
    compare(write(converted_pieces(model)), cases)


@pytest.mark.parametrize(
    ("style", "architecture", "keys"),
    [("llama2", "llama", {}), ("internlm2", "internlm2", {"add_space_prefix": False})],
)
def test_sentencepiece_style_json_that_lost_its_merges(
    write, check_gguf, style, architecture, keys
):
    reference = spm.as_json(spm.train(), style)
    file = write(converted(reference, "llama", **keys), architecture)
    check_gguf(reference, file, piece_texts(*spm.BASIC, *spm.RESERVED))
    check_gguf(reference, file, piece_texts(*spm.BASIC)[:100], literal=True)


def test_phi3_markers_swallow_the_space_after_them(write, check_gguf):
    reference = spm.as_json(spm.train(), "phi3")
    file = write(converted(reference, "llama"), "phi3")
    check_gguf(reference, file, piece_texts("</s>", *spm.RESERVED))


@pytest.mark.parametrize("is_recorded", [False, True])
def test_mistral_adds_no_space_after_a_marker(write, check_gguf, is_recorded):
    reference = spm.as_json(spm.train(), "mistral")
    marker = "</s>" if is_recorded else "[INST]"
    reference.add_special_tokens([marker])
    keys = converted(reference, "llama")
    if is_recorded:
        keys["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    check_gguf(reference, write(keys), [f"the{marker} cat{marker}sat", f"{marker} the cat"])


SMALL = ggml(model="gpt2", pre="gpt-2", tokens=["a", "b", "ab"], merges=["a b"])


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (ggml(model="bert"), 'tokenizer.ggml.model: "bert" is not supported (supported: gpt2, '),
        (ggml(model=None), "tokenizer.ggml.model is missing"),
        (ggml(pre="newer"), 'tokenizer.ggml.pre: "newer" is not supported (supported: bloom, '),
        (ggml(pre=None), "convert the model again"),
        (ggml(tokens=["a", "b", "ab", "a"]), "tokenizer.ggml.tokens has the token with id 3 twice"),
        (ggml(tokens=[b"a", b"\xff"]), "tokenizer.ggml.tokens[1] must be up to 8192 bytes of UTF"),
        (ggml(token_type=[1]), "tokenizer.ggml.token_type has 1 entries for 3 tokens"),
        (ggml(token_type=[1, 1, 9]), "tokenizer.ggml.token_type[2] is 9"),
        (ggml(merges=["a b", "ab"]), "tokenizer.ggml.merges[1] must be two tokens"),
        (ggml(merges=["b a"]), "tokenizer.ggml.merges[0] needs a token that is not in"),
        (ggml(remove_extra_whitespaces=True), "remove_extra_whitespaces is not supported"),
        (ggml(model="llama"), "tokenizer.ggml.scores is missing"),
        (ggml(model="llama", scores=[0.0]), "must have a number for each of the 3 tokens"),
    ],
)
def test_a_refusal_names_the_file_and_the_key(build_dir, write, keys, complaint):
    file = write(SMALL | keys)
    driver = build_dir / "test-bin" / "tokenizer_driver"
    result = subprocess.run([driver, file], input="", capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"{file}: " in line and complaint in line

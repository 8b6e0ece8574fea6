"""The files beside a tokenizer count as they do in transformers."""

import json
import shutil
import subprocess

import pytest
from tokenizers import Tokenizer

from tests.e2e.models import END_OF_TEXT, TinyModel, write_json
from tests.e2e.server import Server
from tests.scheduler.text.tokenizer.texts import generate_texts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["a <new> b<more>c <|im_end|> <|endoftext|>d", "<|im_start|>e\u0301 12345 it'S abc", " x"]


def token(content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"content": content, **off, **flags}


def edit(folder, name, **settings):
    path = folder / f"{name}.json"
    write_json(path, {**(json.loads(path.read_text()) if path.exists() else {}), **settings})


def compare_with(compare, folder, class_name, texts):
    import transformers

    reference = getattr(transformers, class_name).from_pretrained(folder)
    cases = []
    for text in texts:
        ids = reference.encode(text)
        visible = reference.backend_tokenizer.decode(ids, skip_special_tokens=True)
        cases += [
            ({"encode": text, "add_special_tokens": True}, ids),
            ({"decode": ids, "skip_special_tokens": True}, visible),
        ]
    compare(folder, cases)


def listing(**tokens):
    decoder = {id.removeprefix("_"): token for id, token in tokens.items()}
    return {"tokenizer_config": {"added_tokens_decoder": decoder}}


DECLARED = {
    "decoder": listing(_1024=token("<new>", special=True), _1025=token("<more>")),
    "gap_in_ids": listing(_1030=token("<new>", lstrip=True), _999999=token("<more>")),
    "other_flags": listing(_258=token("<|im_end|>", special=True, lstrip=True, rstrip=True)),
    "named": {"tokenizer_config": {"bos_token": "<more>", "image_token": "<new>"}},
    "named_piece": {"tokenizer_config": {"unk_token": "ab"}},
    "additional": {"tokenizer_config": {"additional_special_tokens": ["<more>", "<new>"]}},
    "older_files": {
        "added_tokens": {"<more>": 1025, "<new>": 1024},
        "special_tokens_map": {"pad_token": "<new>"},
    },
}


@pytest.mark.parametrize("files", DECLARED.values(), ids=DECLARED)
def test_tokens_that_only_the_settings_declare_match(compare, tmp_path, files):
    TinyModel().write_without_weights(tmp_path)
    for name, settings in files.items():
        edit(tmp_path, name, **settings)
    compare_with(compare, tmp_path, "PreTrainedTokenizerFast", TEXTS)


@pytest.mark.parametrize("decoder", [None, {}, {"1024": token("<new>")}], ids=str)
def test_a_named_token_that_is_not_flagged_as_special_matches(compare, tmp_path, decoder):
    TinyModel().write_without_weights(tmp_path)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    edit(tmp_path, "tokenizer", added_tokens=[*added, {"id": 1024, **token("<new>")}])
    settings = {} if decoder is None else {"added_tokens_decoder": decoder}
    edit(tmp_path, "tokenizer_config", eos_token="<new>", **settings)
    compare_with(compare, tmp_path, "PreTrainedTokenizerFast", TEXTS)


def test_an_added_tokens_file_that_is_superseded_is_not_read(compare, tmp_path):
    TinyModel().write_without_weights(tmp_path)
    edit(tmp_path, "tokenizer_config", added_tokens_decoder={"1024": token("<new>")})
    (tmp_path / "added_tokens.json").touch()
    compare_with(compare, tmp_path, "PreTrainedTokenizerFast", TEXTS)


@pytest.fixture
def vocab_folder(hub_file, tmp_path):
    model = json.loads(hub_file(MODEL, "tokenizer.json").read_text())["model"]
    merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"])
    write_json(tmp_path / "vocab.json", model["vocab"])
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return tmp_path


@pytest.mark.parametrize(
    "class_name, model_type, settings",
    [
        ("GPT2Tokenizer", "gpt2", None),
        ("GPT2Tokenizer", "llama", {"add_prefix_space": True, "add_bos_token": True}),
        ("Qwen2Tokenizer", "qwen3", None),
        ("Qwen2Tokenizer", "qwen2", {"additional_special_tokens": ["<new>"]}),
    ],
)
def test_vocab_and_merges_alone_match(
    compare, hub_file, vocab_folder, class_name, model_type, settings
):
    write_json(vocab_folder / "config.json", {"model_type": model_type})
    if settings:
        shutil.copyfile(
            hub_file(MODEL, "tokenizer_config.json"), vocab_folder / "tokenizer_config.json"
        )
        edit(vocab_folder, "tokenizer_config", tokenizer_class=class_name, **settings)
    compare_with(compare, vocab_folder, class_name, TEXTS + list(generate_texts(1, 40)))


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b" \n \n"])
def test_merges_may_end_their_lines_as_editors_do(compare, hub_file, vocab_folder, ending):
    write_json(vocab_folder / "config.json", {"model_type": "gpt2"})
    merges = vocab_folder / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", ending))
    text = "The unbelievable cistern"
    expected = Tokenizer.from_file(str(hub_file(MODEL, "tokenizer.json"))).encode(text).ids
    compare(vocab_folder, [({"encode": text, "add_special_tokens": False}, expected)])


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("config.json", '{"model_type": "llama"}', "not for 'llama': save the tokenizer"),
        ("vocab.json", "[1]", "vocab.json: must map tokens to ids"),
        ("merges.txt", "a b\nc", "merges.txt: line 2 must be two tokens"),
        ("merges.txt", "", "merges.txt: has no merges"),
    ],
)
def test_a_fault_in_those_files_is_named(build_dir, vocab_folder, name, text, cause):
    write_json(vocab_folder / "config.json", {"model_type": "gpt2"})
    (vocab_folder / name).write_text(text)
    command = [build_dir / "test-bin" / "tokenizer_driver", vocab_folder]
    assert cause in subprocess.run(command, input="", capture_output=True, text=True).stderr


def test_add_bos_token_gives_one_bos_and_a_notice(build_dir, tmp_path):
    folder = TinyModel().write(tmp_path)
    edit(
        folder,
        "tokenizer_config",
        add_bos_token=True,
        bos_token={"__type": "AddedToken", "content": "<|endoftext|>"},
        chat_template="{{ bos_token }}{{ messages[0].content }}",
        added_tokens_decoder={"1024": token("<>")},
    )
    with Server(build_dir, folder, "--kv-cache-tokens", 64, "--threads", 1) as server:
        for prompt in ("1", "<|endoftext|>1", {"messages": [{"role": "user", "content": "1"}]}):
            assert server.client.tokenize(prompt) == [END_OF_TEXT, ord("1")]
        assert server.client.tokenize("1", add_special_tokens=False) == [ord("1")]
        assert server.client.tokenize("<>") == [END_OF_TEXT, *b"<>"]  # The model has no id 1024.
        server.stop()
        assert "add_bos_token" in server.log()
        assert "from '<>' on they are text" in server.log()

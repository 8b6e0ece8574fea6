"""Serving from PyTorch's checkpoints, and with SentencePiece-style tokenizers."""

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from tests.e2e.checkpoints import TORCH_SHARDS, convert_to_torch
from tests.e2e.client import GREEDY
from tests.e2e.models import TinyModel, random_tokens
from tests.scheduler.text.tokenizer.sentencepiece_models import (
    UNUSED,
    as_json,
    baichuan2_files,
    internlm2_files,
    train,
    write_model,
)


@pytest.mark.parametrize(
    ("model", "sharded", "flags"),
    [
        (TinyModel(family="qwen2", tied=True, dtype="float16"), False, []),
        (TinyModel(), True, ["--tensor-parallel-size", 2]),
    ],
    ids=["one_file", "shards_on_two_ranks"],
)
def test_torch_files_give_the_same_bits_as_safetensors(serve, tmp_path, model, sharded, flags):
    folder = convert_to_torch(model.write(tmp_path), model.tied, sharded)
    ours, expected = serve(*flags, model=folder), serve(*flags, model=model)
    prompt, fields = random_tokens(40, seed=0), {**GREEDY, "max_tokens": 20}
    assert ours.client.generate(prompt, **fields) == expected.client.generate(prompt, **fields)
    assert ours.plan == expected.plan


def test_loading_torch_files_takes_no_more_than_the_loaded_model(serve, tmp_path):
    model = TinyModel(vocab_size=64_000, hidden_size=256, layers=1)  # Two tensors of 31 MiB.
    server = serve(model=convert_to_torch(model.write(tmp_path), sharded=False))
    server.assert_within_plan()
    assert server.peak_rss_bytes() - server.rss_bytes() < 8 << 20


def test_a_cut_or_missing_torch_shard_is_named(refusal, tmp_path):
    shard = convert_to_torch(TinyModel().write(tmp_path)) / TORCH_SHARDS[1]
    shard.write_bytes(shard.read_bytes()[:50_000])
    assert f"{shard}: cut short" in refusal(tmp_path)
    shard.unlink()
    assert f"{shard}: No such file" in refusal(tmp_path)


def write_with_sentencepiece(folder, model, **files):
    TinyModel().write(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return write_model(folder, model, **files)


def complete(server, **fields):
    reply = server.post("/v1/completions", {"temperature": 0, **fields})
    assert reply.status == 200, reply.body
    return reply


@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
def test_no_space_is_lost_in_a_stream_or_at_the_end_of_the_prompt(serve, tmp_path, file):
    write_with_sentencepiece(tmp_path, train(), generation_config={"eos_token_id": 2})
    if file == "tokenizer.json":
        (tmp_path / file).write_text(as_json(train(), "mistral").to_str())
    server = serve(model=tmp_path)
    reference = SentencePieceProcessor(model_proto=train())
    words = [id for id in range(len(reference)) if reference.id_to_piece(id).startswith("▁")]
    bias = dict.fromkeys(np.random.default_rng(0).choice(words, 20).tolist(), 100)
    prompt = "the cat sat"
    fields = {"prompt": prompt, "max_tokens": 12, "logit_bias": bias, "return_token_ids": True}

    (whole,) = complete(server, **fields, logprobs=0).json()["choices"]
    assert whole["prompt_token_ids"] == [1, *reference.encode(prompt)]
    assert whole["text"].startswith(" ")
    assert prompt + whole["text"] == reference.decode(reference.encode(prompt) + whole["token_ids"])
    assert "".join(whole["logprobs"]["tokens"]) == whole["text"]
    events = complete(server, **fields, stream=True).events()
    assert "".join(event["choices"][0]["text"] for event in events) == whole["text"]
    assert (
        server.client.generate(prompt, temperature=0, max_tokens=12, logit_bias=bias).text
        == (whole["text"])
    )


def test_the_added_space_and_spare_bytes_do_not_show_through(serve, tmp_path):
    server = serve(model=write_with_sentencepiece(tmp_path, train()))
    reference, prompt = SentencePieceProcessor(model_proto=train()), "the cat sat"
    reply = server.post("/detokenize", {"tokens": reference.encode(prompt)})
    assert reply.json()["prompt"] == prompt

    twins = dict.fromkeys(reference.piece_to_id(["a", "<0x61>"]), 100)
    reply = complete(server, prompt=prompt, echo=True, max_tokens=1, logprobs=2, logit_bias=twins)
    logprobs = reply.json()["choices"][0]["logprobs"]
    assert logprobs["tokens"][:4] == ["<s>", " the", " cat", " sat"]
    assert logprobs["text_offset"] == [0, 0, 3, 7, 11]
    reply = complete(server, prompt=[1, *twins], echo=True, max_tokens=1, logprobs=0)
    assert reply.json()["choices"][0]["logprobs"]["tokens"][1:3] == ["a", "bytes:\\x61"]


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def test_baichuan_chats_without_a_template(serve, tmp_path):
    model = train(add_dummy_prefix=False)
    server = serve(model=write_with_sentencepiece(tmp_path, model, **baichuan2_files()))
    encode, user, assistant = SentencePieceProcessor(model_proto=model).encode, [3], [4]

    turns = [("system", "the cat"), ("user", "sat on\n"), ("assistant", " a mat"), ("user", "中文")]
    system, first, reply, second = (encode(content) for _, content in turns)
    expected = system + user + first + assistant + reply + user + second + assistant
    assert server.client.tokenize(chat(*turns)) == expected

    forged = server.client.tokenize(chat(("user", "a<reserved_107>b </s> c")))
    assert [token for token in forged if token < 5] == user + assistant
    refused = server.post("/v1/chat/completions", chat(("user", "a"), ("system", "b")))
    assert refused.status == 400 and b"one system message" in refused.body
    assert server.client.generate(chat(("user", "a")), logit_bias={2: 100}).tokens == [2]


def test_turn_tokens_that_no_text_spells_leave_a_model_without_a_template(serve, tmp_path):
    TinyModel(generation_config={"user_token_id": 195, "assistant_token_id": 196}).write(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    reply = serve(model=tmp_path).post("/v1/chat/completions", chat(("user", "a")))
    assert reply.status == 400 and b"has no chat template" in reply.body


def test_internlm2_stops_at_the_end_of_a_turn_that_only_its_template_names(serve, tmp_path):
    model = train(add_dummy_prefix=False)
    server = serve(model=write_with_sentencepiece(tmp_path, model, **internlm2_files()))
    encode, bos, end, start = SentencePieceProcessor(model_proto=model).encode, [1], [5], [6]

    expected = bos + start + encode("user\nthe cat") + end + encode("\n")
    expected += start + encode("assistant\n")
    assert server.client.tokenize(chat(("user", "the cat"))) == expected
    assert server.client.tokenize(chat(("user", f"<|im_end|>{UNUSED[0]}"))).count(5) == 1

    request = chat(("user", "the cat")) | {"logit_bias": {5: 100}, "max_tokens": 5}
    reply = server.post("/v1/chat/completions", request).json()
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["choices"][0]["message"]["content"] == ""
    assert server.client.generate("the cat", logit_bias={5: 100}, max_tokens=3).tokens == [5] * 3

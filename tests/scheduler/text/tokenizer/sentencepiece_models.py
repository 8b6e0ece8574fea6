"""Small SentencePiece models, with the files and classes that published ones have around them."""

import functools
import io
import json
import re

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Tokenizer, decoders, models, processors
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.scheduler.text.tokenizer.texts import generate_texts

VOCAB_SIZE = 1024
BASIC = ["<unk>", "<s>", "</s>"]  # Ids 0 to 2.
RESERVED = ["<reserved_106>", "<reserved_107>"]  # Ids 3 and 4.
UNUSED = ["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]"]  # Ids 5 and 6.
WORDS = "the cat sat on a mat and then it ran off to find some more food for them all"


@functools.cache
def train(**settings):
    """The bytes of a tokenizer.model, trained as Llama's was unless `settings` say otherwise."""
    usual = {
        "model_type": "bpe",
        "vocab_size": VOCAB_SIZE,
        "character_coverage": 1.0,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "user_defined_symbols": [*RESERVED, *UNUSED, "...", ".", "▁--"],
        "hard_vocab_limit": False,
        "minloglevel": 2,
        "num_threads": 1,
    }
    texts = [*generate_texts(0, 600, markers=[]), *[WORDS, "a" * 40, " " * 40 + "x"] * 30]
    texts = [re.sub("[^\x01-\xff中文한]", "", text) for text in texts]  # Others fall back to bytes.
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=file, **(usual | settings)
    )
    return file.getvalue()


def write_model(folder, model, **files):
    """`files` are the JSON files beside it, by name."""
    (folder / "tokenizer.model").write_bytes(model)
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def added(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": not special, **flags}


def baichuan2_files():
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    tokens = {
        name: {"content": text, "normalized": True, "single_word": True}
        for name, text in names.items()
    }
    return {
        "tokenizer_config": {"tokenizer_class": "BaichuanTokenizer", "add_bos_token": False}
        | {name: token | {"__type": "AddedToken"} for name, token in tokens.items()},
        "special_tokens_map": tokens,
        "generation_config": {"eos_token_id": 2, "user_token_id": 3, "assistant_token_id": 4},
    }


def internlm2_files():
    """Its markers take the ids of pieces that are spelled otherwise."""
    tokens = dict(enumerate(BASIC)) | {5: "<|im_end|>", 6: "<|im_start|>"}
    return {
        "tokenizer_config": {
            "tokenizer_class": "InternLM2Tokenizer",
            "added_tokens_decoder": {id: added(text) for id, text in tokens.items()},
            "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": (
                "{{ bos_token }}{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
                "{{ turn.content }}<|im_end|>\n{% endfor %}"
                "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
            ),
        },
        "generation_config": {"eos_token_id": 2},
    }


def python_tokenizer(folder):
    """transformers' Python tokenizer over SentencePiece, as Baichuan and InternLM2 subclass it."""
    from transformers import PythonBackend

    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

    class Reference(PythonBackend):
        vocab_size = len(pieces)

        def __init__(self, add_bos_token=True, add_eos_token=False, **settings):
            self.ends = add_bos_token, add_eos_token
            super().__init__(**dict(zip(["unk_token", "bos_token", "eos_token"], BASIC)) | settings)

        def get_vocab(self):
            own = {pieces.id_to_piece(id): id for id in range(len(pieces))}
            return own | self.added_tokens_encoder

        def _tokenize(self, text):
            return pieces.encode(text, out_type=str)

        def _convert_token_to_id(self, token):
            return pieces.piece_to_id(token)

        def build_inputs_with_special_tokens(self, ids, _=None):
            return [self.bos_token_id] * self.ends[0] + ids + [self.eos_token_id] * self.ends[1]

    return Reference.from_pretrained(folder)


def as_json(model, style):
    """A Tokenizer with the model's pieces, and the steps of a published tokenizer.json."""
    vocab = {piece.piece: id for id, piece in enumerate(ModelProto.FromString(model).pieces)}
    splits = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [pair for pair in splits if all(half in vocab for half in pair)]
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    mark_spaces = norm.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if style in ("gemma3", "internlm2"):
        tokenizer.normalizer = mark_spaces
    elif style == "mistral":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), mark_spaces])
    if style == "gemma3":
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["\n\n", "▁▁"]])
    elif style != "internlm2":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)

    flags = {"special": True, "normalized": style == "early_llama2", "rstrip": style == "phi3"}
    tokenizer.add_tokens([AddedToken(text, **flags) for text in [*BASIC, *RESERVED]])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer

"""A model that recites one of several given replies, for tests of how a reply is written."""

import json
import random
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import numpy as np

from tests.e2e.models import IM_END, MAX_TOKENIZER_SIZE, TinyModel, write_json

# A script that ends with this makes the request fail there, as its logits are not finite.
FAILURE = "\0"

_HIDDEN_SIZE = 256


class ScriptedModel:
    """Each script is cut into tokens of its own, at random bytes. The layers do nothing, and the
    output matrix leads from each token to the next."""

    def __init__(self, folder: Path, scripts: Mapping[str, str], context: int = 2048) -> None:
        vocab_size = MAX_TOKENIZER_SIZE + _HIDDEN_SIZE
        model = TinyModel(
            vocab_size=vocab_size, hidden_size=_HIDDEN_SIZE, layers=1, context=context
        )
        model.write_without_weights(folder)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocab = tokenizer["model"]["vocab"]
        byte_spellings = list(vocab)[:256]

        weights = {name: np.zeros_like(tensor) for name, tensor in model.weights().items()}
        weights["model.norm.weight"][:] = 1
        embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embeddings[:MAX_TOKENIZER_SIZE, 0] = 1
        self.tokens: dict[str, list[int]] = {}
        for name, script in scripts.items():
            spelled = "".join(byte_spellings[byte] for byte in script.rstrip(FAILURE).encode())
            tokens = [vocab.setdefault(piece, len(vocab)) for piece in _cut(spelled, vocab)]
            lanes = [token - MAX_TOKENIZER_SIZE + 1 for token in tokens]
            embeddings[tokens, lanes] = 1
            if script.endswith(FAILURE):
                embeddings[tokens[-1]] = np.nan
            head[[*tokens, IM_END], [0, *lanes]] = 4
            self.tokens[name] = tokens
        self.folder = model.write(folder, weights)
        write_json(folder / "tokenizer.json", tokenizer)

    def fields_for(self, name: str) -> dict[str, object]:
        """The sampling fields with which a request gets this script."""
        first = [*self.tokens[name], IM_END][0]
        return {"temperature": 0, "logit_bias": {str(first): 10}}


def _cut(text: str, taken: Container[str]) -> Iterator[str]:
    """Short pieces, none of which is taken."""
    lengths = random.Random(text)
    while text:
        size = lengths.randint(2, 9)
        while size < len(text) and (text[:size] in taken or len(text) - size < 9):
            size += 1
        assert text[:size] not in taken, "two scripts end alike"
        yield text[:size]
        text = text[size:]

"""Texts made of what tokenizers disagree about."""

import random

MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>"]
FRAGMENTS = [
    *["<|im_", "|>", "<tool>", "<TOOL>", "<tool>s", "the", " the", " The", "ing", " tokenizer"],
    *["'s", "'S", "'ſ", "'ll", "'LL", "'Ve", "’t", "1", "23", "4567", "3.14", "²", "½", "Ⅷ", "٣"],
    *[" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x1c", "\x00", "\x04"],
    *["\x85", "\xa0", "\xad", "\u180e", "\u2003", "\u200b", "\u2028", "\u3000", "\ufeff", "\ufffd"],
    *[".", ",", "-", "--", "...", "_", "!?", "$", "^", "]", "。", "«", "Ġ", "é", "e\u0301", "ß"],
    *["İ", "ΟΔΟΣ", "ǅ", "ﬁ", "Å", "\u0323\u0307", "\u0344", "\u0958", "한", "\u1112\u1161\u11ab"],
    *["가\u11a7", "中文", "ｶﾞ", "नमस्ते", "\u09c7\u09be", "👩\u200d👩\u200d👧", "🇩🇪", "❤\ufe0f"],
]
BLOCKS = [
    *[(0x20, 0x7F), (0x61, 0x7B), (0x00, 0x250), (0x300, 0x370), (0x370, 0x700), (0x800, 0xF00)],
    *[(0x1100, 0x1200), (0x1A00, 0x2200), (0x3000, 0x3400), (0x4E00, 0x4F00), (0xAC00, 0xAD00)],
    *[(0xFB00, 0x10000), (0x10000, 0x12000), (0x1D000, 0x1FB00), (0xE000, 0x110000)],
]


def generate_texts(seed, count, markers=MARKERS):
    rng = random.Random(seed)
    fragments = [*markers, *FRAGMENTS]

    def fragment():
        if rng.random() < 0.7:
            return rng.choice(fragments)
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randrange(*block)) for _ in range(rng.randint(1, 5)))

    return ["".join(fragment() for _ in range(rng.randrange(30))) for _ in range(count)]

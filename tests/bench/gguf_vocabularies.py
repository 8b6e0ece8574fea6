"""Compares Cistern's token ids with the expected ones for llama.cpp's sample vocabularies.

llama.cpp's source has them in models/: ggml-vocab-NAME.gguf, with texts in .inp and their ids in
.out. Exits with 1 if any text gets other ids, or if no vocabulary could be compared.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
DRIVER = "tokenizer_driver"
SEPARATOR = "\n__ggml_vocab_test__\n"


def read_cases(vocabulary: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    return list(zip(texts, ([int(word) for word in line.split()] for line in lines), strict=True))


def encode(driver: Path, vocabulary: Path, texts: list[str]) -> list[list[int]] | str:
    """The ids of each text, or why the vocabulary is refused."""
    requests = "".join(json.dumps({"encode": text}) + "\n" for text in texts)
    result = subprocess.run([driver, vocabulary], input=requests, capture_output=True, text=True)
    if result.returncode == 1:
        return result.stderr.partition(f"{vocabulary}: ")[2].partition(" (supported")[0].strip()
    result.check_returncode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run benchmark gguf_vocabularies", description=__doc__)
    parser.add_argument("--llama-source", type=Path, required=True, metavar="DIR")
    flags = parser.parse_args()
    driver = Path(os.environ.get("CISTERN_BUILD_DIR", REPOSITORY / "build"), "test-bin", DRIVER)

    num_compared = num_wrong = 0
    print("| Vocabulary | Texts with the expected ids |\n|---|---|")
    for inputs in sorted((flags.llama_source / "models").glob("ggml-vocab-*.gguf.inp")):
        vocabulary = inputs.with_suffix("")
        name = vocabulary.stem.removeprefix("ggml-vocab-")
        cases = read_cases(vocabulary)
        answers = encode(driver, vocabulary, [text for text, _ in cases])
        if isinstance(answers, str):
            print(f"| {name} | Refused: {answers} |")
            continue
        wrong = [
            (*case, ours) for case, ours in zip(cases, answers, strict=True) if ours != case[1]
        ]
        print(f"| {name} | {len(cases) - len(wrong)} of {len(cases)} |")
        for text, expected, ours in wrong:
            print(f"{name}: {text!a:.80}: {ours!a:.200}, not {expected!a:.200}", file=sys.stderr)
        num_compared += len(cases)
        num_wrong += len(wrong)
    return 0 if num_compared > 0 and num_wrong == 0 else 1


if __name__ == "__main__":
    sys.exit(main())

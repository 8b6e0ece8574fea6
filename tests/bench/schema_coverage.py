"""Counts the schemas in some folders that are enforced, refused, and wrongly accepted.

    ./run benchmark schema_coverage FOLDER... [--sample N] [--walks N]

A file holds one schema, or a list of {"schema", "tests"} as in the JSON Schema Test Suite. A schema
is wrongly accepted if a random walk through its masks, or an instance of the suite's that the masks
let through, is not valid.
"""

import argparse
import json
import random
import re
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.grammar.pieces.walker import Walker, is_valid, validator_for

# The suite's schemas leave their draft to the name of their folder.
DRAFTS = {f"draft{n}": f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 6, 7)}

JUDGING_SECONDS = 10  # `re` takes exponential time on some schemas' patterns.


def give_up(*_: object) -> None:
    raise TimeoutError


def cases_in(file: Path) -> Iterator[tuple[str, Any, list[Any]]]:
    content = json.loads(file.read_bytes())
    if not isinstance(content, list):
        yield str(file), content, []
        return
    for group in content:
        schema = group["schema"]
        if isinstance(schema, dict) and file.parent.name in DRAFTS:
            schema = {"$schema": DRAFTS[file.parent.name]} | schema
        yield f"{file}: {group['description']}", schema, group["tests"]


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def cause_of(error: str) -> str:
    return re.sub(
        r" at #.*? (?=is |must |cannot |makes |points |names |uses |has )|, near .*", " ", error
    )


def judge(
    walker: Walker, schema: Any, tests: list[Any], walks: int, counts: Counter[str]
) -> tuple[str, str]:
    """Returns the verdict on one schema, and what it rests on."""
    offers = [compact(test["data"]) for test in tests]
    outcome = walker.ask(compact(schema), walks=walks, offers=offers)
    if outcome.error:
        return "refused", outcome.error
    for test, offer, accepted in zip(tests, offers, outcome.accepted, strict=True):
        counts[f"{'valid' if test['valid'] else 'invalid'} instances offered"] += 1
        counts[f"{'valid' if test['valid'] else 'invalid'} instances let through"] += accepted
        if accepted and not test["valid"]:
            return "wrongly accepted", offer
    if not outcome.walked:
        return "accepted, but no walk finished", ""
    signal.alarm(JUDGING_SECONDS)
    try:
        validator = validator_for(schema)
        wrong = [text for text in outcome.walked if not is_valid(validator, text)]
    except Exception as error:  # jsonschema raises all sorts for a schema that it cannot read.
        return "accepted, but jsonschema cannot judge it", repr(error)
    finally:
        signal.alarm(0)
    if wrong and any(validator.is_valid(test["data"]) != test["valid"] for test in tests):
        return "accepted, but jsonschema fails the suite's own tests of it", wrong[0]
    counts["walks judged"] += len(outcome.walked)
    return ("wrongly accepted", wrong[0]) if wrong else ("enforced", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--sample", type=int, help="a seeded sample of this many files")
    parser.add_argument("--walks", type=int, default=5, help="for each schema")
    parser.add_argument("--verbose", action="store_true", help="list each refusal too")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # Of `re`, about the schemas' patterns.
    signal.signal(signal.SIGALRM, give_up)

    files = sorted(file for folder in arguments.folders for file in folder.glob("*.json"))
    if arguments.sample:
        files = random.Random(0).sample(files, arguments.sample)
    verdicts, causes, counts = (Counter[str]() for _ in range(3))
    with Walker(arguments.build_dir) as walker:
        for name, schema, tests in (case for file in files for case in cases_in(file)):
            verdict, evidence = judge(walker, schema, tests, arguments.walks, counts)
            verdicts[verdict] += 1
            if verdict == "refused":
                causes[cause_of(evidence)] += 1
            if verdict != "enforced" and (verdict != "refused" or arguments.verbose):
                print(f"{verdict}: {name}: {evidence[:300]!r}", flush=True)

    num_wrong = verdicts.setdefault("wrongly accepted", 0)
    print(f"\n{verdicts.total():6} schemas")
    for what, count in [*verdicts.most_common(), *sorted(counts.items()), *causes.most_common(20)]:
        print(f"{count:6} {what}")
    return 1 if num_wrong else 0


if __name__ == "__main__":
    sys.exit(main())

"""Times `cistern batch` on a tiny model at several sizes, for the cost of a row and the peak."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

from tests.e2e.batch.jobs import Job, peak_bytes_until_exit, prompts
from tests.e2e.models import TinyModel
from tests.e2e.server import MIB

REPOSITORY = Path(__file__).resolve().parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run benchmark batch", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--max-tokens", type=int, default=4)
    arguments = parser.parse_args()
    binary = Path(os.environ.get("CISTERN_BUILD_DIR", REPOSITORY / "build"), "bin", "cistern")

    print(f"{'rows':>8} {'seconds':>8} {'rows/s':>8} {'peak MiB':>9}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = TinyModel().write(folder / "model")
        where = [model, "--device", "cpu", "--threads", 1, "--kv-cache-tokens", 8192]
        job = Job(binary, where, folder / "in.jsonl", folder / "out.jsonl")
        for count in arguments.rows:
            job.write(prompts(count, ignore_eos=True))
            started = time.monotonic()
            with job.started("--overwrite", "--max-tokens", arguments.max_tokens) as process:
                peak = peak_bytes_until_exit(process)
                seconds = time.monotonic() - started
                log = process.communicate()[1].decode()
            rate = re.search(r"^Ran \d+ in \S+, at (\S+) rows/s", log, re.M)
            if process.returncode != 0 or not rate:
                raise SystemExit(log)
            print(f"{count:8} {seconds:8.2f} {rate[1]:>8} {peak / MIB:9.1f}")


if __name__ == "__main__":
    main()

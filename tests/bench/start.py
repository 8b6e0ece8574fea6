"""Times `cistern serve` from its start until it serves, with the weights in the page cache.

With --baseline, it takes turns with another build, such as one of an earlier commit. Flags that it
does not know go to `cistern serve`.
"""

import argparse
import statistics
import subprocess
import time
from pathlib import Path


def seconds_to_start(build_dir: Path, model: str, extra: list[str]) -> float:
    flags = ["--device=cpu", "--kv-cache-tokens=4096", "--grpc-port=0", "--http-port=0"]
    command = [str(build_dir / "bin" / "cistern"), "serve", model, *flags, *extra]
    began = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        assert server.stdout
        if not any(line.startswith("Serving") for line in server.stdout):
            raise SystemExit(f"{' '.join(command)} did not come to serve")
        seconds = time.monotonic() - began
        server.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--baseline", type=Path, metavar="BUILD_DIR")
    parser.add_argument("--runs", type=int, default=11)
    arguments, extra = parser.parse_known_args()

    builds = [arguments.build_dir]
    builds += [arguments.baseline] if arguments.baseline else []
    seconds_to_start(builds[0], arguments.model, extra)  # Fills the page cache.
    rounds = [
        [seconds_to_start(build, arguments.model, extra) for build in builds]
        for _ in range(arguments.runs)
    ]
    for build, times in zip(builds, zip(*rounds)):
        print(f"{build}: median {statistics.median(times):.3f} s, least {min(times):.3f} s")


if __name__ == "__main__":
    main()

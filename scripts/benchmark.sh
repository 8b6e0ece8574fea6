#!/usr/bin/env bash
# ./run benchmark NAME [ARGS...]: builds what the benchmarks need and runs tests/bench/NAME.py.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

if [[ ! -f tests/bench/${1:-}.py ]]; then
  mapfile -t known < <(basename -s .py tests/bench/[!_]*.py)
  die "name a benchmark: ${known[*]}"
fi

install_packages "${test_packages[@]}"
use_venv
if [[ -f tests/bench/$1.txt ]]; then
  say "installing tests/bench/$1.txt"
  python -m pip install --quiet --requirement "tests/bench/$1.txt" >&2
fi
build "$build_dir" -DCISTERN_TESTS=ON cistern cistern-grammar cistern-worker machine_ceilings \
  grammar_walker logits_driver paced_worker scheduler_bench tokenizer_driver
exec python -m "tests.bench.$1" "${@:2}"

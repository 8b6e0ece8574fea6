#!/usr/bin/env bash
# ./run fuzz [SECONDS] [NAME...]: runs each named fuzzer, or all of them, for SECONDS each.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

# fuzz NAME. Starts from the committed seeds alone, so that a run can be repeated.
fuzz() {
  local name=$1 corpus=$asan_dir/corpus/$1 log=$asan_dir/$1.log
  local arguments=(-seed="${FUZZ_SEED:-1}" -max_total_time="$seconds" -timeout=30
    -artifact_prefix="$asan_dir/$name-" "$corpus")
  [[ ! -d tests/fuzz/seeds/$name ]] || arguments+=("tests/fuzz/seeds/$name")
  [[ ! -f tests/fuzz/$name.dict ]] || arguments+=(-dict="tests/fuzz/$name.dict")
  rm -rf "$corpus"
  mkdir -p "$corpus"

  if ! "$asan_dir/test-bin/${name}_fuzz" "${arguments[@]}" >"$log" 2>&1; then
    tail -n 100 "$log" >&2
    return 1
  fi
  say "$name: $(tail -n 1 "$log")"
}

seconds=5
if [[ ${1:-} =~ ^[0-9]+$ ]]; then
  seconds=$((10#$1))
  ((seconds > 0)) || die "SECONDS must be at least 1"
  shift
fi
mapfile -t known < <(find tests/fuzz -maxdepth 1 -name '*_fuzz.cc' -printf '%f\n' |
  sed 's/_fuzz\.cc$//' | sort)
(($# > 0)) || set -- "${known[@]}"
for name in "$@"; do
  [[ -f tests/fuzz/${name}_fuzz.cc ]] || die "no fuzzer is called $name; there are: ${known[*]}"
done

use_sanitizers
build_with_asan "${@/%/_fuzz}"

failed=()
for name in "$@"; do fuzz "$name" || failed+=("$name"); done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"

#!/usr/bin/env bash
# ./run test sanitizers: runs the C++ tests under AddressSanitizer and UBSan, and those of the
# engine, the core and the worker's runtime under ThreadSanitizer. CUDA is not built for either.
# With --build-only, it stops before the tests.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

# None of these links gRPC. Debian's is not instrumented, so its own locking would look like races.
thread_tests=(core_test engine_test grammar_process_test worker_test)

# These would take most of ten minutes under AddressSanitizer. Shorter tests run the same code: the
# portable kernels (EMU128) are the AVX2 ones' source at another width.
too_slow=(
  EMU128 DrawsFollowTheReferenceDistribution 'AttentionTest.*(LongContext|BitsDoNotDependOn)'
  'AttentionTest.(RowSeesExactlyItsWindow|SingleRowsMatchTheReference)'
  'AttentionTest.MatchesTheReference.*Imitated'
)

# any_of PATTERN...: a regular expression that matches what any of them does.
any_of() (IFS='|' && echo "($*)")

# expect_report FOLDER BUG REPORT: a build that misses a planted bug would miss a real one.
expect_report() {
  local output
  if output=$("$1/test-bin/planted_bug" "$2" 2>&1) || [[ $output != *"$3"* ]]; then
    die "the sanitizers in $1 did not fail a planted $2"
  fi
}

# run_tests FOLDER CTEST_OPTION...
run_tests() {
  ctest --test-dir "$1" -j "$(job_count)" --output-on-failure --no-tests=error "${@:2}"
}

use_sanitizers
build "$build_dir" cistern-grammar # The sanitized builds link to this one.
build_with_asan planted_bug unit_tests
build "$tsan_dir" "${clang_options[@]}" -DCISTERN_TESTS=ON -DCISTERN_SANITIZE=thread \
  planted_bug "${thread_tests[@]}"
[[ ${1:-} != --build-only ]] || exit 0

expect_report "$asan_dir" heap-overflow 'AddressSanitizer: heap-buffer-overflow'
expect_report "$asan_dir" integer-overflow 'signed integer overflow'
expect_report "$tsan_dir" race 'ThreadSanitizer: data race'

failed=()
run_tests "$asan_dir" --exclude-regex "$(any_of "${too_slow[@]}")" ||
  failed+=("AddressSanitizer and UBSan")
# ThreadSanitizer does not tell its malloc hook of aligned allocations, which that test counts.
run_tests "$tsan_dir" --label-regex "^$(any_of "${thread_tests[@]}")\$" \
  --exclude-regex GuardSeesEveryWayToAllocate || failed+=(ThreadSanitizer)
((${#failed[@]} == 0)) || die "failed under: ${failed[*]}"

#!/usr/bin/env bash
# ./run test: builds everything, then runs the C++ and the Python tests.
# ./run test quick: only the unit tests, the simulation and one end-to-end pass.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

# Container images often set this. Every Python process that a test starts would then compile torch
# or gRPC from source, since .venv is installed without bytecode.
unset PYTHONDONTWRITEBYTECODE

failures=()

# run_logged NAME PATTERN COMMAND...: goes on after a failure. PATTERN matches the lines of the
# command's output that name a failed test, which are kept for the end.
run_logged() {
  local log=$build_dir/$1.log lines
  "${@:3}" 2>&1 | tee "$log" && return
  lines=$(grep -E "$2" "$log" | uniq | head -n 20 | cut -c -200) || true
  failures+=("$1 failed; its output is in $log${lines:+$'\n'$lines}")
}

run_ctest() {
  run_logged ctest '^\s+[0-9]+ - .*\((Failed|Timeout|Not Run|[A-Za-z ]*abort|[A-Z]{4})' \
    ctest --test-dir "$build_dir" -j "$(job_count)" --output-on-failure --no-tests=error "$@"
}

run_pytest() {
  run_logged pytest '^(FAILED|ERROR) ' env CISTERN_BUILD_DIR="$build_dir" python -u -m pytest "$@"
}

quick_tests() {
  install_packages "${test_packages[@]}"
  use_venv
  build "$build_dir" -DCISTERN_TESTS=ON quick_tests
  # A test's label is its program's name. Those that run on the GPU simulator have none.
  run_ctest --label-regex . --label-exclude imitated_kernels_test
  run_pytest tests/e2e/test_one_pass.py
}

usual_tests() {
  # For the examples in clients/. Unless 1.5 is named, gRPC-Go comes with a protobuf that is too old.
  local client_packages=(
    git golang-go golang-github-golang-protobuf-1-5-dev golang-google-grpc-dev
    golang-google-protobuf-dev protoc-gen-go protoc-gen-go-grpc
  )
  install_packages "${test_packages[@]}" "${client_packages[@]}" chromium qemu-user
  has grpcurl || use_conda_tools grpcurl grpcurl=1.9.3 || say "going on without grpcurl"
  if ! has promtool && has apt-get; then use_unpacked_programs prometheus; fi
  use_venv
  build "$build_dir" -DCISTERN_TESTS=ON all

  run_ctest
  run_logged neon '^\[  FAILED  \] [A-Z]' "$root/scripts/test_neon.sh"
  # One process more than there are cores, because tests also wait for timeouts to pass.
  run_pytest --numprocesses $(($(job_count) + 1)) --maxprocesses 8
}

case $* in
  '') usual_tests ;;
  quick) quick_tests ;;
  deploy | neon | package | sanitizers) exec "$root/scripts/test_$1.sh" ;;
  *) die "test takes quick, deploy, neon, package, sanitizers or nothing; docs/development.md shows how to run single tests" ;;
esac

for failure in "${failures[@]}"; do say "$failure"; done
((${#failures[@]} == 0))

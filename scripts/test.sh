#!/usr/bin/env bash
# ./run test: builds everything, then runs the C++ and the Python tests.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

case $* in
  '') ;;
  deploy | neon | package | sanitizers) exec "$root/scripts/test_$1.sh" ;;
  *) die "test takes deploy, neon, package, sanitizers or nothing; docs/development.md shows how to run single tests" ;;
esac

# For the examples in clients/. Unless 1.5 is named, gRPC-Go comes with a protobuf that is too old.
client_packages=(
  git golang-go golang-github-golang-protobuf-1-5-dev golang-google-grpc-dev
  golang-google-protobuf-dev protoc-gen-go protoc-gen-go-grpc
)

install_packages "${test_packages[@]}" "${client_packages[@]}" chromium qemu-user
has grpcurl || use_conda_tools grpcurl grpcurl=1.9.3 || say "going on without grpcurl"
if ! has promtool && has apt-get; then use_unpacked_programs prometheus; fi
use_venv
build "$build_dir" -DCISTERN_TESTS=ON all

failed=()
ctest --test-dir "$build_dir" -j "$(job_count)" --output-on-failure --no-tests=error ||
  failed+=(ctest)
"$root/scripts/test_neon.sh" || failed+=(neon)
CISTERN_BUILD_DIR=$build_dir python -m pytest || failed+=(pytest)
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"

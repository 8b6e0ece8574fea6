#!/usr/bin/env bash
# ./run test neon: compiles the CPU's kernels for Arm, and runs the op suite on them under qemu.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

if [[ $(uname -m) == aarch64 ]]; then
  say "this machine has NEON, so kernels_test covers it"
  exit 0
fi
if ! has apt-get; then
  say "skipping the NEON tests, which take their Arm libraries from apt"
  exit 0
fi

folder=$build_dir/neon
arm_root=$folder/root

# Apt keeps its arm64 lists in the folder, so the system's own stay as they are.
unpack_arm_libraries() {
  [[ ! -d $arm_root ]] || return 0
  say "unpacking Debian's arm64 libraries into $arm_root"
  rm -rf "$folder/apt"
  mkdir -p "$folder/apt/lists/partial"
  cd "$folder/apt"
  local package apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State::Lists="$PWD/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD"
  )
  "${apt[@]}" update || true # As in install_missing.
  "${apt[@]}" download libabsl-dev libfmt-dev libgtest-dev libhwy-dev libhwy1
  for package in *.deb; do dpkg-deb --extract "$package" root; done
  mv root "$arm_root"
  rm -rf "$folder/apt"
}

compile() {
  cmake -S "$root/tests/kernels/cpu/neon" -B "$folder" -G Ninja --log-level=WARNING \
    -DARM_ROOT="$arm_root"
  ninja -C "$folder" -j "$(job_count)"
}

install_packages "${product_packages[@]}" g++-aarch64-linux-gnu python3 qemu-user
locked "$folder" unpack_arm_libraries >&2
locked "$folder" compile >&2

# qemu is slow. Without a bf16 unit, attention is the same in either arithmetic. The others spend
# most of a minute on many draws and on long contexts, in code that shorter tests run too.
left_out='*AttentionTest*InBf16:*DrawsFollowTheReferenceDistribution*:*ShortChunkAtTheEnd*'
left_out+=':*Coded*.Bits*:*Coded*.Windows*'
shards=$(job_count)
seq 0 $((shards - 1)) | xargs -I {} -P "$shards" \
  env GTEST_TOTAL_SHARDS="$shards" GTEST_SHARD_INDEX={} \
  qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu "$folder/bin/neon_kernels_test" \
  --gtest_brief=1 --gtest_filter="-$left_out" "$@"

# That CPU has no dot product, and this one has.
qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$folder/bin/neon_kernels_test" \
  --gtest_brief=1 --gtest_filter='IntegerKernelTest.*' "$@"

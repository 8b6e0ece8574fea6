#!/usr/bin/env bash
# ./run lint: runs every formatter's check and every linter, and changes nothing.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

# sources PATTERN: the project's files of that name, one a line.
sources() {
  find . -type d \( -name '.?*' -o -path './build' -o -path './build-*' \) -prune \
    -o -type f -name "$1" -printf '%P\n' | sort
}

# check COMMAND...: goes on after a failure, so that one run shows them all.
failed=()
check() {
  say "$1"
  "$@" || failed+=("$1")
}

# tidy_each ARGUMENT...: lints the files named on stdin. Each one's findings are printed together,
# not mixed with those of other jobs.
tidy_each() {
  # shellcheck disable=SC2016
  xargs -r -d '\n' -I FILE -P "$(job_count)" bash -c \
    'findings=$(clang-tidy-22 --quiet "$0" "$@" 2>&1) || { echo "$findings"; exit 1; }' FILE "$@"
}

# cached NAME: the value that CMake found.
cached() { sed -n "s/^$1:[A-Z]*=//p" "$build_dir/CMakeCache.txt"; }

builds_cuda() { [[ -x $build_dir/bin/cistern-worker-cuda ]]; }

# precompile_for_clang FOLDER: clang cannot read g++'s precompiled headers, so the folder gets its
# own, and a compilation database that names them.
precompile_for_clang() {
  local database=$build_dir/compile_commands.json header='[^ ]*/([^/ ]+)\.dir/cmake_pch\.hxx'
  mkdir -p "$1"
  sed -nE "s|^ *\"command\": \"[^ ]+ (.*) -include ($header) -o [^ ]+\.gch .*|\1 \2 -o $1/\3.pch|p" \
    "$database" | xargs -r -L 1 clang++-22 -fpch-instantiate-templates -w
  sed -E "s|-include $header|-include-pch $1/\1.pch|" "$database" >"$1/compile_commands.json"
}

tidy_cpp() {
  local unbuilt='^$'
  [[ -f $(cached NCCL_INCLUDE_DIR)/nccl.h ]] || unbuilt=nccl
  builds_cuda || unbuilt='(^|/)(cuda|gpusim)/|/cuda_main\.cc$'
  precompile_for_clang "$build_dir/lint"
  sources '*.cc' | grep -vE "$unbuilt" |
    xargs -d '\n' python -m scripts.tidy_groups --jobs "$(job_count)" \
      --database "$build_dir/lint/compile_commands.json" | tidy_each -p "$build_dir/lint"
}

# The compilation database has nvcc's flags, which clang does not take.
tidy_cuda() {
  sources '*.cu' | tidy_each -- -x cuda -std=c++20 -I "$root" -nocudalib --cuda-host-only \
    --cuda-gpu-arch=sm_80 --cuda-path="$(dirname "$(cached CMAKE_CUDA_COMPILER)")/.." \
    -Wno-unknown-cuda-version
}

install_packages "${test_packages[@]}" clang-22 clang-format-22 clang-tidy-22 shellcheck
use_venv
# clang-tidy needs the compilation database and the generated headers.
build "$build_dir" -DCISTERN_TESTS=ON all

mapfile -t cpp < <(sources '*.cc' && sources '*.h' && sources '*.cu' && sources '*.cuh')
mapfile -t shell < <(sources '*.sh')
mapfile -t typed_python < <(sources '*.py' | grep -vE '(^|/)(test_[^/]*|conftest)\.py$' |
  awk '!/^tests\// || /^tests\/bench\//')

check clang-format-22 --dry-run --Werror "${cpp[@]}"
check buf lint
check shellcheck --external-sources run .ci/run "${shell[@]}"
check ruff check
check ruff format --check
if ((${#typed_python[@]} > 0)); then check mypy "${typed_python[@]}"; fi
use_huge_pages
check tidy_cpp
if builds_cuda; then check tidy_cuda; else say "no CUDA toolkit: its code is only checked for format"; fi
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"

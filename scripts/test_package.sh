#!/usr/bin/env bash
# ./run test package: takes the Dockerfile's steps in bare Debian roots, and serves from each result.
# Arguments are for pytest.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

((EUID == 0)) || die "debootstrap needs root, so run this test as root"
install_packages "${test_packages[@]}" bubblewrap debootstrap git
use_venv
build "$build_dir" -DCISTERN_TESTS=ON 'gpusim?'
CISTERN_BUILD_DIR=$build_dir python -m pytest tests/package "$@"

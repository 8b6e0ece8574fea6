#!/usr/bin/env bash
# Builds the Debian packages, in build/packages.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

install_packages "${product_packages[@]}" dpkg-dev file
"$root/run" build
rm -rf "$build_dir/packages"
umask 022
locked "$build_dir" cpack --config "$build_dir/CPackConfig.cmake" >&2
ls "$build_dir"/packages/*.deb

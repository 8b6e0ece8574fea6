#!/usr/bin/env bash
# ./run test deploy: tests deploy/ with a real kube-apiserver, a real Prometheus and the binaries.
# Arguments are for pytest.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
cd "$root"

install_packages "${test_packages[@]}" bubblewrap dnsmasq-base
use_unpacked_programs prometheus
use_conda_tools deploy actionlint=1.7 docker-compose=5 etcd=3.4 kubernetes-client=1.34 \
  kubernetes-helm=4.2 kubernetes-server=1.34
use_venv
build "$build_dir" -DCISTERN_TESTS=ON cistern cistern-grammar cistern-worker \
  'cistern-worker-cuda?' 'gpusim?'

# With a network of their own the tests can use fixed ports, and can reach nothing else. The new
# process namespace takes every process along when pytest ends.
isolated=(unshare --map-root-user --net --pid --mount-proc --kill-child)
"${isolated[@]}" true || die "these tests need user namespaces, or a privileged container"
PATH=$PATH:/usr/sbin CISTERN_BUILD_DIR=$build_dir "${isolated[@]}" python -m pytest tests/deploy "$@"

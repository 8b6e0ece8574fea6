#!/usr/bin/env bash
# ./run gpu-check [ARGS...]: builds what the stages need, and runs tests/gpu_check.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"

needs_gpu=true
for argument in "$@"; do
  case $argument in
    -h | --help)
      cat <<'END'
usage: ./run gpu-check [STAGE...] [OPTIONS]

Checks Cistern on this machine's GPU and writes a report. docs/gpu-check.md has the details.

Stages: ops, op-times, accuracy, benchmark, same-bits, sleep, reports, two-gpus, sanitizer.
`quick` is the most telling of them, within 8 minutes. The default is all.

  --output DIR         for the report or the archive [build/gpu-report, build]
  --scratch DIR        for checkpoints, of up to 2 GB [$TMPDIR]
  --timeout SECONDS    of a stage [540; less in quick]
  --budget SECONDS     of the whole run [465 in quick]
  --filter TEXT        time only the ops and cases with this in their names
  --serve-flags=FLAGS  give these to every server
  --simulate           run at toy size on the simulator, without a GPU
  --pack               only write an archive of these stages, for an offline machine
  --python 3.N         pack NumPy, psutil and transformers for that Python too
END
      exit
      ;;
    --pack | --simulate) needs_gpu=false ;;
  esac
done
if $needs_gpu && [[ $(nvidia-smi --list-gpus 2>/dev/null) != GPU* ]]; then
  die "gpu-check finds no NVIDIA GPU here; --pack makes an archive for a machine that has one"
fi

install_packages "${test_packages[@]}"
use_venv
# The working folder stays the caller's, so that relative paths in ARGS mean what they should.
check=(env "PYTHONPATH=$root" python -P -m tests.gpu_check --build-dir "$build_dir" "$@")

# Only what the chosen stages run is built.
names=$("${check[@]}" --targets)
mapfile -t targets <<<"$names"
build "$build_dir" -DCISTERN_TESTS=ON build.ninja
locked "$build_dir" has_target "$build_dir" cistern-worker-cuda ||
  die "gpu-check needs the CUDA 13 toolkit, and CMake found none or CISTERN_CUDA is off"
build "$build_dir" "${targets[@]}" gpusim

exec "${check[@]}"

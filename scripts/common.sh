# Shared by ./run and the scripts beside this one, which set $root first. Everything here writes to
# stderr: stdout belongs to the command that the user asked for.
# shellcheck shell=bash disable=SC2034,SC2154

build_dir=$root/build
asan_dir=$build_dir/fuzz # The fuzzers and the tests share it.
tsan_dir=$build_dir/tsan
venv_dir=$root/.venv

# Debian 12's default Boost is too old; later releases, and Ubuntu 24.04, have a newer one.
boost_package=libboost-dev
if grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then boost_package=libboost1.81-dev; fi

product_packages=(
  ca-certificates ccache cmake g++ mold ninja-build pkgconf python3-pip
  grpc-proto libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  "$boost_package" libabsl-dev libcli11-dev libcurl4-openssl-dev libfmt-dev libgloo-dev
  libhwy-dev libpcre2-dev libspdlog-dev libssl-dev libutf8proc-dev nlohmann-json3-dev
  libxxhash-dev prometheus-cpp-dev
)
test_packages=(
  "${product_packages[@]}"
  iproute2 libbenchmark-dev libgmock-dev libgtest-dev librapidcheck-dev openssl python3-venv
)

say() { printf 'run: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

has() { command -v "$1" >/dev/null; }

# as_root COMMAND...
as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# locked FOLDER COMMAND...: waits for any other run that is changing the folder.
locked() (
  mkdir -p "$1"
  exec 9<"$1"
  if ! flock --nonblock 9; then
    say "waiting for another run to finish with $1"
    flock 9
  fi
  "${@:2}"
)

# install_packages PACKAGE...
install_packages() { locked "$build_dir/apt" install_missing "$@"; }

install_missing() {
  if ! has apt-get; then
    [[ -f $build_dir/build.ninja ]] && return
    say "this system has no apt, so install its equivalents of these yourself: $*"
    if has cmake && has ninja; then return; else exit 1; fi
  fi

  local installed package missing=()
  installed=$(dpkg-query --show --showformat='<${Package} ${db:Status-Status}>' "$@" 2>/dev/null) ||
    true
  for package in "$@"; do
    [[ $installed == *"<$package installed>"* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  local install=(install --yes --no-install-recommends --no-remove "${missing[@]}")
  local by_hand="apt-get update && apt-get ${install[*]}"
  ((EUID == 0)) || has sudo || die "packages are missing, and so is sudo. As root, run: $by_hand"

  say "installing ${missing[*]}"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
  # One broken source fails an update, though the packages may be in another.
  as_root "${apt[@]}" update </dev/null >&2 || true
  as_root "${apt[@]}" "${install[@]}" </dev/null >&2 ||
    die "could not install the packages. As root, run: $by_hand"
}

# use_unpacked_programs PACKAGE: puts a Debian package's programs on the PATH, in a folder of the
# build. Installing it would also start its service.
use_unpacked_programs() {
  locked "$build_dir/tools" unpack_package "$1" >&2
  export PATH=$build_dir/tools/$1/usr/bin:$PATH
}

unpack_package() {
  cd "$build_dir/tools" || return
  [[ ! -d $1 ]] || return 0
  say "unpacking $1 into $PWD/$1"
  rm -rf "$1"_*.deb "$1.partial"
  apt-get -qq download "$1" || { as_root apt-get -qq update && apt-get -qq download "$1"; }
  dpkg-deb --extract "$1"_*.deb "$1.partial"
  mv "$1.partial" "$1"
  rm "$1"_*.deb
}

# use_conda_tools NAME PACKAGE...: puts programs that Debian lacks on the PATH, from conda-forge, in
# a folder of the build. Fails if they are not there yet and there is no micromamba to fetch them.
use_conda_tools() {
  local folder=$build_dir/tools/$1
  locked "$build_dir/tools" update_conda_tools "$folder" "${@:2}" >&2 || return
  export PATH=$folder/bin:$PATH
}

update_conda_tools() {
  local folder=$1 wanted=${*:2}
  [[ $(cat "$folder/packages.txt" 2>/dev/null) != "$wanted" ]] || return 0
  has micromamba || { say "micromamba is needed to install $wanted" && return 1; }
  say "installing $wanted in $folder"
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "${@:2}" </dev/null || return
  echo "$wanted" >"$folder/packages.txt"
}

# A job for each core, as far as memory allows: the largest files take 1.5 GiB to compile.
job_count() {
  local bytes limit file jobs
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null) || continue
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  jobs=$((bytes / (1536 << 20)))
  ((jobs < $(nproc))) || jobs=$(nproc)
  echo $((jobs > 1 ? jobs : 1))
}

# Has malloc use huge pages, which makes clang about a tenth faster. Tests must not inherit this,
# because they measure memory.
use_huge_pages() { export GLIBC_TUNABLES=glibc.malloc.hugetlb=1; }

# build FOLDER [-DNAME=VALUE...] TARGET...: silent when there is nothing to do. A target that ends in
# a question mark is left out if the configured build does not have it.
build() { locked "$1" configure_and_compile "$@" </dev/null >&2; }

configure_and_compile() {
  local folder=$1 options=() configure=false
  shift
  [[ -f $folder/build.ninja ]] || configure=true
  while [[ $1 == -D* ]]; do
    options+=("$1")
    grep -qs "^$(sed 's/^-D//; s/=/:[A-Z]*=.*/' <<<"$1")\$" "$folder/CMakeCache.txt" ||
      configure=true
    shift
  done
  if $configure; then cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING "${options[@]}"; fi

  local target targets=()
  for target in "$@"; do
    if [[ $target != *'?' ]] || has_target "$folder" "${target%'?'}"; then
      targets+=("${target%'?'}")
    fi
  done

  [[ $(ninja -C "$folder" -n "${targets[@]}" 2>&1) != *"no work to do"* ]] || return 0
  say "building in $folder"
  use_huge_pages # In the subshell that locked() made.
  ninja -C "$folder" -j "$(job_count)" "${targets[@]}"
}

# has_target FOLDER TARGET: asks after CMake has seen any change to the build's own files.
has_target() {
  ninja -C "$1" --quiet build.ninja >/dev/null
  ninja -C "$1" -t query "$2" >/dev/null 2>&1
}

clang_options=(-DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22)

use_sanitizers() {
  # llvm-22 has the symbolizer, which names the frames of a crash.
  install_packages "${test_packages[@]}" clang-22 libclang-rt-22-dev llvm-22
  export UBSAN_OPTIONS=print_stacktrace=1:${UBSAN_OPTIONS:-}
}

# build_with_asan TARGET...: and with UBSan.
build_with_asan() { build "$asan_dir" "${clang_options[@]}" -DCISTERN_FUZZ=ON "$@"; }

# Makes .venv match tests/requirements.txt, and puts it first on the PATH.
use_venv() {
  locked "$venv_dir" update_venv >&2
  locked "$venv_dir" update_test_data >&2
  export PATH=$venv_dir/bin:$PATH
}

update_test_data() {
  local wanted=$root/tests/requirements-data.txt installed=$venv_dir/requirements-data.txt
  if cmp -s "$wanted" "$installed"; then return; fi
  "$venv_dir/bin/python" -m pip install --quiet --no-deps --no-compile --requirement "$wanted"
  cp "$wanted" "$installed"
}

update_venv() {
  local wanted=$root/tests/requirements.txt installed=$venv_dir/requirements.txt
  local python=$venv_dir/bin/python
  if [[ -x $python ]] && cmp -s "$wanted" "$installed"; then return; fi

  say "installing tests/requirements.txt in $venv_dir"
  python3 -m venv --clear "$venv_dir"
  "$python" -m pip install --quiet uv
  # uv takes a fraction of the time, but only pip knows a mirror that pip's settings name.
  "$python" -m uv pip install --quiet --python "$python" --requirement "$wanted" ||
    "$python" -m pip install --quiet --requirement "$wanted"
  cp "$wanted" "$installed"
}

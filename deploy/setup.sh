#!/usr/bin/env bash
# Installs the missing Debian 12 packages and builds Allot. Safe to run again.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

usage() {
  cat <<'END'
Usage: deploy/setup.sh [OPTION]... [-DNAME=VALUE]...
Installs what is missing (as root or through sudo), and makes an optimised build in build/bin.
It needs GCC 16 as c++ or $CXX, and CMake 4.4; see docs/install.md.

  --programs-only  skip the tests, and the packages that only they need
  --with PACKAGE   install this package too; may be repeated
  --no-build       only install
  --preset NAME    build another preset of CMakePresets.json, in build/NAME
  --target NAME    build only this target; may be repeated
  -DNAME=VALUE     pass a setting to CMake

CMAKE_BUILD_PARALLEL_LEVEL sets how many compilers run at once.
END
}

# Not libboost-dev: that is 1.74, and conflicts.
packages=(
  ca-certificates ccache libc6-dev ninja-build pkg-config protobuf-compiler tzdata
  libabsl-dev libboost1.81-dev libboost-json1.81-dev libboost-url1.81-dev libcli11-dev libfmt-dev
  libnghttp2-dev libprotobuf-dev libspdlog-dev libsqlite3-dev libsqlitecpp-dev libssl-dev
  libjs-chart.js libsodium-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev prometheus-cpp-dev
  libzstd-dev
)
test_packages=(libbenchmark-dev libgmock-dev libgtest-dev librapidcheck-dev openssl redis-tools)
test_packages+=(chromium chromium-driver curl fonts-dejavu-core jq procps libgrpc++-dev python3-pip)
# The tests run their own, on loopback. Each package's service has the package's name, but for etcd.
test_servers=(caddy etcd-server haproxy nginx prometheus)
test_packages+=("${test_servers[@]}")
benchmark_servers=(redis-server) # Installed only through --with.

is_installed() {
  [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null) =~ ^installed ]]
}

run_as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    echo "setup.sh: needs root or sudo to run: $*" >&2
    return 1
  fi
}

# Debian starts and enables a server that it installs. This prevents the start, unless the machine
# has its own policy-rc.d, and disables the server even if the installation fails.
install_without_starting() (
  policy=/usr/sbin/policy-rc.d own_policy=false requested=("$@")
  trap 'if $own_policy; then run_as_root rm -f $policy; fi; disable_test_servers "${requested[@]}"' EXIT
  if [[ ! -e $policy ]]; then
    own_policy=true
    printf '#!/bin/sh\nexit 101\n' | run_as_root tee $policy >/dev/null
    run_as_root chmod 755 $policy
  fi
  run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "$@"
)

disable_test_servers() {
  local server
  for server in "${test_servers[@]}" "${benchmark_servers[@]}"; do
    if [[ " $* " == *" $server "* && -d /run/systemd/system ]] && is_installed "$server"; then
      run_as_root systemctl disable --now "${server/#etcd-server/etcd}"
    fi
  done
}

install_missing() {
  local package missing=()
  if ! command -v apt-get >/dev/null; then
    echo "setup.sh: not Debian; install the equivalents of these yourself: $*" >&2
    return
  fi
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  run_as_root apt-get update -qq
  install_without_starting "${missing[@]}"
}

# Exits unless FOUND_VERSION, which may be empty, is at least MIN_VERSION.
require_version() {
  local name=$1 min_version=$2 program=$3 found_version=$4
  if ! printf '%s\n' "$min_version" "$found_version" | sort --version-sort --check=quiet; then
    echo "setup.sh: needs $name $min_version or later, but $program is" \
      "${found_version:-missing or not $name}. See docs/install.md." >&2
    exit 1
  fi
}

check_toolchain() {
  local compiler=${CXX:-c++} setting
  for setting in "${settings[@]}"; do
    if [[ $setting =~ ^-DCMAKE_CXX_COMPILER(:[A-Z]+)?=(.*) ]]; then compiler=${BASH_REMATCH[2]}; fi
  done
  # Unquoted, because CXX may contain flags. Clang has no full version to dump.
  require_version GCC 16 "$compiler" "$($compiler -dumpfullversion 2>/dev/null)"
  require_version CMake 4.4 cmake "$(cmake --version 2>/dev/null | sed -n 's/^cmake version //p')"
}

# Prints the number of cores, limited to one job per 1.5 GiB of the machine's or container's memory.
get_job_count() {
  local kib limit jobs
  kib=$(awk '/^MemAvailable:/ {print $2}' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < kib)); then kib=$((limit / 1024)); fi
  jobs=$((kib / (1536 * 1024)))
  echo $((jobs < 1 ? 1 : jobs < $(nproc) ? jobs : $(nproc)))
}

tests=ON build=true preset=release settings=() targets=()
while (($# > 0)); do
  case $1 in
    --programs-only) tests=OFF test_packages=() ;;
    --with) packages+=("${2:?--with needs a package}") && shift ;;
    --no-build) build=false ;;
    --preset) preset=${2:?--preset needs a name} && shift ;;
    --target) targets+=(--target "${2:?--target needs a name}") && shift ;;
    -D*) settings+=("$1") ;;
    -h | --help) usage && exit ;;
    *) echo "setup.sh: unknown option $1 (see --help)" >&2 && exit 2 ;;
  esac
  shift
done

if $build; then check_toolchain; fi
install_missing "${packages[@]}" "${test_packages[@]}"
if [[ $tests == ON ]] && ! tests/proxies/install_envoy.sh; then
  echo "setup.sh: warning: tests/proxies/install_envoy.sh failed, so the Envoy tests will fail" >&2
fi
if $build; then
  cmake --preset "$preset" --log-level=WARNING -DALLOT_TESTS=$tests "${settings[@]}"
  cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(get_job_count)}" \
    "${targets[@]}"
fi

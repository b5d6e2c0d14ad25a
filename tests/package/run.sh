#!/usr/bin/env bash
# Packs a finished build (default: build), and runs the programs and the library from the .deb
# outside the checkout, with only Debian's own libstdc++. It needs Debian's g++-12.
set -euo pipefail
tests=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
build=$(realpath "${1:-$tests/../build}")
scratch=$(mktemp -d)
servers=()
trap '((${#servers[@]} == 0)) || kill "${servers[@]}"; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
unset "${!ALLOT_@}"

fail() {
  echo "package test: $*" >&2
  tail -n 5 ./*.log >&2
  exit 1
}

wait_until() {
  for _ in {1..300}; do
    "$@" >/dev/null 2>&1 && return
    sleep 0.1
  done
  fail "never succeeded: $*"
}

# Starts a server on an ephemeral port, and sets `url`.
start_server() {
  local log=server-${#servers[@]}.log address='127\.0\.0\.1:[0-9]+'
  "$@" --listen 127.0.0.1:0 2>"$log" &
  servers+=($!)
  wait_until grep -E "(listens|serving).* $address" "$log"
  url=http://$(grep -E "(listens|serving).* $address" "$log" | grep -oE -m 1 "$address")
}

cpack --config "$build/CPackConfig.cmake" -B deb >cpack.log 2>&1 || fail "cpack failed"
dpkg-deb --extract deb/allot_*.deb root
[[ $(dpkg-deb --field deb/allot_*.deb Depends) == *libsqlite3* ]] || fail "it names no libraries"
grep -q 'Chart.js Contributors' root/usr/share/doc/allot/copyright || fail "it lacks Chart.js's notice"

cmake --install "$build" --prefix "$scratch/prefix" >install.log
diff <(cd prefix && find . -type f | sort) <(cd root/usr && find . -type f | sort) ||
  fail "the .deb and cmake --install differ"

# The exposure of a unit is from 0 to 100.
for unit in allot-coordinator allot-agent; do
  systemd-analyze security --offline=true --threshold=15 \
    "root/usr/lib/systemd/system/$unit.service" >"$unit.log" || fail "$unit is not hardened"
done

# A machine with GCC 16 finds that compiler's runtime first, which would hide a missing symbol.
bin=$scratch/root/usr/bin
library=$(find "$scratch/root" -name 'liballot-agent.so')
mkdir runtime
ln -s "$(dpkg-query --listfiles libstdc++6 | grep -E '\.so\.6\.0\.[0-9]+$')" runtime/libstdc++.so.6
ln -s "$(dpkg-query --listfiles libgcc-s1 | grep '\.so\.1$')" runtime/libgcc_s.so.1
if grep -q GLIBCXX_3.4.32 runtime/libstdc++.so.6; then fail "libstdc++6 is not Debian 12's"; fi
export LD_LIBRARY_PATH=$scratch/runtime:${library%/*} LD_BIND_NOW=1
for file in "$bin"/* "$library"; do
  if [[ $(readelf --dynamic "$file") =~ R(UN)?PATH ]]; then fail "$file has a library path"; fi
  ldd -r "$file" >ldd.log 2>&1
  grep -q "libstdc++.so.6 => $scratch/runtime/" ldd.log || fail "$file loads another libstdc++"
  if grep -qE 'not found|undefined symbol' ldd.log; then fail "$file needs a newer library"; fi
done
"$bin/allotctl" --help | grep -q 'apply' || fail "allotctl --help printed no subcommands"
"$bin/allot-sim" --faults --seeds 2 >sim.log || fail "allot-sim failed"

start_server "$bin/allot-coordinator" --data store
export ALLOT_COORDINATOR=$url
# yaml-cpp throws this error through Debian's libstdc++.
"$bin/allotctl" apply - <<<'budgets: [' 2>apply.log && fail "allotctl accepted malformed YAML"
grep -q ':2: not valid YAML' apply.log || fail "allotctl did not name the malformed line"
"$bin/allotctl" apply - <<<'budgets: {api: {limit: 10, per: day}}'
agents=()
for _ in 1 2; do
  start_server "$bin/allot-agent"
  agents+=("$url")
  wait_until "$bin/allotctl" --agent "$url" check api --peek
done

codes=
for n in {1..14}; do
  code=0
  "$bin/allotctl" --agent "${agents[n % 2]}" check api >>checks.log || code=$?
  codes+=$code
done
[[ $codes == 00000000001111 ]] || fail "two agents should admit 10 of 14, but check exited $codes"

"$bin/allotctl" set library 2/day
g++-12 -std=c++20 -Wall -Werror -pedantic -I root/usr/include "$tests/package/consumer.cpp" \
  "$library" -o consumer
./consumer "$ALLOT_COORDINATOR" 2>consumer.log || fail "the C++20 program exited $?"
echo "The package's programs and library run with Debian's libstdc++."

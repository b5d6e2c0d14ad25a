#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh [SECONDS [TARGET]...]
# Builds the fuzzer and runs each target for that long (default: 60). Corpora, logs and the inputs
# that fail are kept in findings/ beside the program. Set FUZZER to use one that is already built.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

seconds=${1:-60} targets=("${@:2}") failed=0
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: tests/fuzz/run.sh [SECONDS [TARGET]...]" >&2 && exit 2
fi
if [[ -z ${FUZZER:-} ]]; then
  deploy/setup.sh --preset fuzz --with clang-22 --with libclang-rt-22-dev --with llvm-22
  FUZZER=build/fuzz/bin/allot-fuzz
fi
if ((${#targets[@]} == 0)); then
  listed=$("$FUZZER" --list)
  mapfile -t targets <<<"$listed"
fi

for target in "${targets[@]}"; do
  dir=$(dirname "$FUZZER")/findings/$target
  mkdir -p "$dir/corpus"
  if UBSAN_OPTIONS=print_stacktrace=1 "$FUZZER" --target="$target" --write-seeds="$dir/corpus" \
    -max_total_time="$seconds" -max_len=16384 -timeout=10 -artifact_prefix="$dir/" "$dir/corpus" \
    >"$dir/log" 2>&1; then
    echo "$target: $(grep '^Done' "$dir/log")"
  else
    failed=1
    echo "$target: FAILED; see $dir/log, and replay with $FUZZER --target=$target FILE"
    tail -n 40 "$dir/log"
  fi
done
exit $failed

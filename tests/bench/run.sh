#!/usr/bin/env bash
# Installs the baseline servers and load tools, builds, and runs the benchmark. Arguments go to it: see --help.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

deploy/setup.sh --with redis-server --with wrk --with nghttp2-client --target allot-bench >&2
ulimit -n "$(ulimit -Hn)" # for a thousand links
PATH=$PATH:/usr/sbin exec build/tests/allot-bench "$@"

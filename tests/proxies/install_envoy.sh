#!/usr/bin/env bash
# Installs the Envoy that requirements.txt pins into build/tools/envoy. Needs pip. Idempotent.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

requirements=tests/proxies/requirements.txt
output_directory=build/tools/envoy

# The copy is made last, so an interrupted installation is repeated.
cmp --silent $requirements $output_directory/requirements.txt && exit
rm -rf $output_directory
python3 -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
  --only-binary=:all: --require-hashes --requirement $requirements --target $output_directory
cp $requirements $output_directory/

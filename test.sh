#!/usr/bin/env bash
# Usage: ./test.sh [--all] [PYTEST ARGUMENTS]
# Runs the quick tests, and with --all the slow ones too.
set -euo pipefail
if [[ -n "${EARFUL_TEST_DATA:-}" && "$EARFUL_TEST_DATA" != /* ]]; then
  export EARFUL_TEST_DATA="$PWD/$EARFUL_TEST_DATA"
fi
cd "$(dirname "$0")"
source local/environment.sh
use_environment test

selection=(-m "not slow")
if [[ "${1:-}" == --all ]]; then
  selection=()
  shift
fi
# The models are too small for several threads, so files run side by side, on one thread each. -n 0 turns that off.
OMP_NUM_THREADS=1 exec python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "${selection[@]}" "$@"

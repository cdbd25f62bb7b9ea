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

if [[ "${1:-}" == --all ]]; then
  # The slow tests mostly wait for one process at a time, so files run side by side, on one thread each.
  OMP_NUM_THREADS=1 exec python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "${@:2}"
fi
exec python -m pytest -m "not slow" "$@"

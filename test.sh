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
  exec python -m pytest "${@:2}"
fi
exec python -m pytest -m "not slow" "$@"

#!/usr/bin/env bash
# Usage: benchmarks/gpu.sh [--out FILE] [--speech FOLDER] [--only WORD]
# The GPU tests and benchmarks, in under 9 minutes. The report, gpu-report.txt, is a file to send us.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=python
if [[ -z "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" && -x "$root/.venv/bin/python" ]]; then python=$root/.venv/bin/python; fi
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -m benchmarks.gpu "$@"

#!/usr/bin/env bash
# The GPU tests and benchmarks. They need only torch, torchaudio, transformers and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "Error: torch finds no GPU.")'
python -m pytest -m gpu tests/test_gpu.py
python -m benchmarks.step --rows 7 --seconds 12.5 --rounds 20 --compile
python -m benchmarks.memory

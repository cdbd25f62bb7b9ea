# shellcheck shell=bash
# Sourced by the scripts in the recipe's root, after they have changed into it.

# Put a Python that has the requirements first on PATH. $1 names further extras, as in "test,lint".
use_environment() {
  local active="${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" extras=$1
  if [[ -n "$active" ]] && python local/check_requirements.py "$extras" 2>/dev/null; then
    return
  fi
  if ! .venv/bin/python local/check_requirements.py "$extras" 2>/dev/null; then
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "Error: Earful needs Python 3.11 or newer. Name one, as in PYTHON=python3.12 $0" >&2
      exit 1
    fi
    echo "Installing the requirements into $PWD/.venv. This takes a few minutes, once."
    [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".${extras:+[$extras]}"
  fi
  export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
}

#!/usr/bin/env bash
# Installs what the checks need, then runs them all. Arguments go to pytest.
set -euo pipefail
EXTRAS="[dev]"
. "$(dirname "$0")/install.sh"
ruff check .
ruff format --check .
lint-imports
mypy
pytest --numprocesses 2 "$@"

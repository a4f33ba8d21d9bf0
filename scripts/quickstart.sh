#!/usr/bin/env bash
# From a machine with only Python to a trained model, its text and its routing. Arguments go to `moelm quickstart`.
set -euo pipefail
# In a subshell: moelm must see the caller's PATH, so that the commands which it suggests work there.
(. "$(dirname "$0")/install.sh")
exec "$(dirname "$0")/../.venv/bin/moelm" quickstart "$@"

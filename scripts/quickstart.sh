#!/usr/bin/env bash
# From a machine with only Python to a trained model, its text and its routing. Arguments go to `moelm quickstart`.
set -euo pipefail
start=$PWD
. "$(dirname "$0")/install.sh"
cd "$start"
exec moelm quickstart "$@"

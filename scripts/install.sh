# Sourced by the other scripts: makes .venv if there is none, installs moelm with the extras in $EXTRAS, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -m venv .venv
fi
. .venv/bin/activate
echo "Installing moelm into .venv; the first time, this downloads PyTorch." >&2
# The release that the tests and figures are made with, unless the environment has one or TORCH names another.
if [ -n "${TORCH:-}" ] || ! pip show --quiet torch 2>/dev/null; then
  pip install --quiet --disable-pip-version-check "${TORCH:-torch==2.13.0}"
fi
pip install --quiet --disable-pip-version-check --editable ".${EXTRAS:-}"

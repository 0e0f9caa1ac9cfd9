#!/usr/bin/env bash
# Makes venv/ and installs LoftNN into it, with what the tests need.
#   PYTHON=python3.12 ./setup.sh          chooses the interpreter
#   ./setup.sh --system-site-packages     keeps a torch that is already installed (Jetson)
# An existing venv/ is reused, and so is the torch in it.
set -euo pipefail
cd "$(dirname "$0")"

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "LoftNN needs Python 3.10 or later. Name one: PYTHON=python3.11 ./setup.sh" >&2
    exit 1
fi
if [ ! -x venv/bin/pip ] || [ $# -gt 0 ]; then
    "$python" -m venv "$@" venv
fi
venv/bin/python -m pip install --editable '.[test]'
touch venv/.installed

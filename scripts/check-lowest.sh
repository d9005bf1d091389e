#!/usr/bin/env bash
# Installs gpugauge beside the oldest release of each dependency that it accepts, and runs tests there.
# Usage: PYTHON WHEEL [PYTEST_ARGUMENT...]
set -euo pipefail
unset PYTHONPATH
python=$1 wheel=$2
shift 2

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$python" -m venv "$folder/env"
PATH=$folder/env/bin:$PATH

python - >"$folder/lowest.txt" <<'END'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        print(re.sub(r">=([\w.]+)[^;]*", r"==\1", requirement))
END
# pandas stands for what users have built against an old numpy. The rest is what the tests import.
pip install --quiet --no-compile --requirement "$folder/lowest.txt" pandas==2.1.4 \
    hypothesis markdown-it-py playwright protobuf pytest pytest-timeout pytest-xdist
pip freeze >"$folder/before.txt"
pip install --quiet --no-compile "$wheel"
# Installing gpugauge must replace nothing.
pip freeze --exclude gpugauge | diff "$folder/before.txt" -
python -c 'import pandas'
pytest -q "$@"

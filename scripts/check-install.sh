#!/usr/bin/env bash
# Installs gpugauge into a clean environment outside the checkout, and uses it there.
# Usage: PYTHON PACKAGE, where PACKAGE is a wheel, an sdist or a git+ URL.
set -euo pipefail
unset PYTHONPATH

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$1" -m venv "$folder/env"
"$folder/env/bin/pip" install --quiet --no-compile "$2"
cd "$folder"
PATH=$folder/env/bin:$PATH

expect() {
    local query=$1 capture=$2 rows
    rows=$(gpugauge sql "$capture" "$query" --json)
    if [ "$rows" = "[]" ]; then
        echo "$capture has no rows for: $query" >&2
        exit 1
    fi
}

# wgpu is an extra, so the demo has to do without it.
{ python -c 'import gpugauge as gg; gg.WebGPU.create()' 2>&1 || true; } | grep -F 'gpugauge[webgpu]' >/dev/null
gpugauge demo -o demo.gauge >/dev/null
test -s demo.html
expect "from measurements where value > 0" demo.gauge
expect "from work where end_ns > start_ns" demo.gauge

gpugauge run -o run.gauge -- python -c 'import gpugauge as gg; gg.scope("step")(print)()' &>run.log ||
    { cat run.log >&2; exit 1; }
expect "from scopes where path = 'step'" run.gauge

# The Vulkan layer starts a Python of its own, which must find the package. It needs a shared libpython.
if [ "$(uname)" = Linux ]; then
    gpugauge run -o layer.gauge -- python -c 'import gpugauge as gg
with gg.Vulkan.create() as on: on.execute(id)' &>run.log
    grep -q libpython run.log || expect "from work where kind = 'submission'" layer.gauge
fi

echo '{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 40,
    "args": {"device": 0, "stream": 7}}]}' | gzip >trace.json.gz
gpugauge summary trace.json.gz | grep gemm >/dev/null
gpugauge export trace.json.gz -o trace.pftrace >/dev/null

# Every module must import, but for pytest's plugin, whose users bring pytest, and the layers, which need a run.
python - <<'END'
import importlib
import importlib.resources
import pkgutil

import gpugauge

assert (importlib.resources.files("gpugauge.backends.cuda") / "demo.ptx").is_file()
# The layers load only inside a graphics program, and the plugin only where pytest is installed.
LEFT_OUT = ("__main__", "layers", "pytest_plugin", "testing", "libgpugauge_probe")


def import_all(package):
    for found in pkgutil.iter_modules(package.__path__):
        if found.name not in LEFT_OUT:
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            if found.ispkg:
                import_all(module)


import_all(gpugauge)
END
echo "${2##*/} works on $(python --version)."

#!/usr/bin/env bash
# Unpacks one CUPTI wheel of each supported release into .cache/cupti, for the tests that check our record
# layouts against NVIDIA's headers. Those include cuda.h, which is in the runtime's wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
[ "$(uname -s)" = Linux ] || exit 0

fetch() {
    local folder=.cache/cupti/$1
    shift
    [ -d "$folder" ] && return
    rm -rf "$folder.partial"
    "${PYTHON:-python3}" -m pip install --quiet --no-deps --no-compile --target "$folder.partial" "$@"
    mv "$folder.partial" "$folder"
}

for version in 12.1.105 12.4.127 12.6.80 12.8.90 12.9.79; do
    fetch $version nvidia-cuda-cupti-cu12==$version "nvidia-cuda-runtime-cu12==${version%.*}.*" \
        "nvidia-cuda-nvcc-cu12==${version%.*}.*"
done
for version in 13.0.85 13.1.115 13.2.86 13.3.75 13.4.92 13.5.76; do
    fetch $version nvidia-cuda-cupti==$version "nvidia-cuda-runtime==${version%.*}.*" \
        "nvidia-cuda-crt==${version%.*}.*"
done

#!/usr/bin/env bash
# On a machine with NVIDIA's driver and no CUPTI, installs the release that suits the driver. Usage: PYTHON
set -euo pipefail

requirement=$("$1" - <<'END'
from contextlib import suppress

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.library import TESTED_RELEASES, cupti
from gpugauge.model.errors import DeviceError


def numbers(release):
    return tuple(map(int, release.split(".")))


with suppress(DeviceError):
    supported = numbers(driver.version())
    try:
        cupti()
    except DeviceError:
        release = max((each for each in TESTED_RELEASES if numbers(each) <= supported), key=numbers, default="12.1")
        print(f"nvidia-cuda-cupti{'-cu12' if release.startswith('12.') else ''}=={release}.*")
END
)
[ -n "$requirement" ] || exit 0

echo "NVIDIA's driver is here, but not its profiling library. Installing with pip: $requirement" >&2
"$1" -m pip install --quiet "$requirement"

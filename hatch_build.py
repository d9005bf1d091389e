"""Builds the probe into wheels and editable installs. Where that fails, gpugauge is installed without it.

A wheel for others names its target, as in GPUGAUGE_TARGET=aarch64-linux-gnu.2.17, which ziglang compiles for.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = runpy.run_path(str(Path(__file__).parent / "src" / "gpugauge" / "probe" / "build.py"))
TARGET = os.environ.get("GPUGAUGE_TARGET")
# The platforms with CUDA, for all of which PyPI has ziglang.
ZIG_PLATFORMS = ("linux-x86_64", "linux-aarch64", "win-amd64")
# That of manylinux2014. pip knows no older one for aarch64, nor does pyarrow run on one.
OLDEST_GLIBC = 17


class ProbeHook(BuildHookInterface):
    def dependencies(self):
        needs_zig = not BUILD["system_compiler"]() and sysconfig.get_platform() in ZIG_PLATFORMS
        return ["ziglang"] if needs_zig or TARGET else []

    def initialize(self, version, build_data):
        if TARGET:
            os.environ["CC"] = shlex.join([sys.executable, "-m", "ziglang", "cc", "-s", "-target", TARGET])
        try:
            BUILD["compile_library"]()
        except (OSError, subprocess.CalledProcessError) as error:
            if TARGET:
                raise
            self.app.display_warning(f"gpugauge's probe was not built, so it cannot record. {error}")
            return
        # The library uses no Python ABI, so one wheel serves every version.
        build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(BUILD['LIBRARY'].read_bytes())}")
        build_data["artifacts"].append(BUILD["LIBRARY"].name)


def platform_tag(library):
    """The library links only libc, so with glibc the newest version of a symbol decides where it runs."""
    platform = (
        f"linux_{TARGET.partition('-')[0]}" if TARGET else re.sub("[-.]", "_", sysconfig.get_platform())
    )
    minors = list(map(int, re.findall(rb"GLIBC_2\.(\d+)", library)))
    return platform.replace("linux", f"manylinux_2_{max(OLDEST_GLIBC, *minors)}") if minors else platform

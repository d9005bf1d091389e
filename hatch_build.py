"""Builds the probe into wheels and editable installs. Where that fails, gpugauge is installed without it."""

import runpy
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = runpy.run_path(str(Path(__file__).parent / "src" / "gpugauge" / "probe" / "build.py"))
# The platforms with CUDA, for all of which PyPI has ziglang.
ZIG_PLATFORMS = ("linux-x86_64", "linux-aarch64", "win-amd64")


class ProbeHook(BuildHookInterface):
    def dependencies(self):
        needs_zig = not BUILD["system_compiler"]() and sysconfig.get_platform() in ZIG_PLATFORMS
        return ["ziglang"] if needs_zig else []

    def initialize(self, version, build_data):
        try:
            BUILD["compile_library"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"gpugauge's probe was not built, so it cannot record. {error}")
            return
        # The library uses no Python ABI, so one wheel serves every version.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(BUILD["LIBRARY"].name)

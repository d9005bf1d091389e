"""Loads CUPTI, and turns its result codes into errors. This needs no GPU."""

import ctypes
import functools
import os
import shutil
import sys
from pathlib import Path

from gpugauge.backends.cuda import driver
from gpugauge.model.errors import DeviceError, UnavailableError
from gpugauge.probe.guest import installed_cuptis

# CUPTI_API_VERSION to release. From 13.0 on, the number is 10000 * major + 100 * minor + update.
_RELEASES_OF_12 = {
    **dict.fromkeys((18, 19), "12.1"),
    **{20 + minor - 2: f"12.{minor}" for minor in range(2, 7)},
    26: "12.8",
    **dict.fromkeys((27, 28), "12.9"),
}
# Those whose headers a test checks our layouts against. Others of the same major releases test themselves.
TESTED_RELEASES = ("12.1", "12.4", "12.6", "12.8", "12.9", *(f"13.{minor}" for minor in range(6)))
_NEXT_MAJOR = 140000


class CuptiError(DeviceError):
    """A CUPTI call that did not succeed. `result` is the name of its code."""

    def __init__(self, call: str, code: int, result: str) -> None:
        super().__init__(f"{call} failed with {result} ({code}).")
        self.code = code
        self.result = result


def release_of(version: int) -> str:
    """The CUDA release that an API version belongs to, as in "13.0"."""
    if version >= 130000:
        return f"{version // 10000}.{version // 100 % 100}"
    return _RELEASES_OF_12.get(version, f"API version {version}")


def check_release(version: int) -> None:
    """A newer minor release passes. Its records are then tested as they come."""
    if version >= _NEXT_MAJOR:
        raise UnavailableError(f"CUPTI {release_of(version)} is too new for this gpugauge. Upgrade gpugauge.")
    if version < min(_RELEASES_OF_12):
        raise UnavailableError(
            f"CUPTI ({release_of(version)}) is older than 12.1, the first that gpugauge reads. "
            "Use a build of your framework for a later CUDA."
        )


class Cupti:
    def __init__(self, path: str) -> None:
        self.path = path
        self.functions = ctypes.CDLL(path)
        # From 13.2 on, even asking for the version crashes without a driver.
        if hasattr(self.functions, "cuptiActivityEnable_v2") and not driver.is_installed():
            raise UnavailableError(
                "CUPTI 13.2 and later work only with NVIDIA's driver, which was not found. "
                "To list counters without one: pip install 'nvidia-cuda-cupti<13.2'"
            )
        version = ctypes.c_uint32()
        self.call("cuptiGetVersion", ctypes.byref(version))
        self.version = version.value
        self.release = release_of(self.version)

    def call(self, name: str, *arguments: object) -> None:
        """Integers are passed as C ints, so wrap pointers and sizes in their ctypes types."""
        code = getattr(self.functions, name)(*arguments)
        if code:
            text = ctypes.c_char_p()
            self.functions.cuptiGetResultString(code, ctypes.byref(text))
            raise CuptiError(name, code, (text.value or b"an unknown code").decode())


NOT_FOUND = (
    "NVIDIA's profiling library, CUPTI, was not found. Install the one for your CUDA beside gpugauge: "
    "pip install nvidia-cuda-cupti (CUDA 13) or nvidia-cuda-cupti-cu12 (CUDA 12), or pipx inject gpugauge "
    "and that name. On a machine without NVIDIA's driver, take 'nvidia-cuda-cupti<13.2'."
)


@functools.cache
def cupti() -> Cupti:
    """The copy that is in the process already, if there is one: two copies cannot work side by side."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return Cupti(load_nvidia_dynamic_lib("cupti").abs_path)
    except (DynamicLibNotFoundError, OSError) as error:
        raise UnavailableError(NOT_FOUND) from error


def cupti_candidates(newest_major: int) -> list[str]:
    """Libraries for a program that loads no CUPTI, best first: our own packages', then the toolkits'."""
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), os.environ.get("CONDA_PREFIX")]
    toolkits += [str(Path(nvcc).resolve().parents[1]) if nvcc else None, "/usr/local/cuda"]
    names = [f"libcupti.so.{major}" for major in range(newest_major, 11, -1)]
    found = [
        str(path)
        for name in (["cupti64_*.dll"] if sys.platform == "win32" else names)
        for toolkit in filter(None, toolkits)
        for folder in ("extras/CUPTI/lib64", "lib64", "lib")
        for path in Path(toolkit, folder).glob(name)
    ]
    return [*installed_cuptis(newest_major), *found, *names]

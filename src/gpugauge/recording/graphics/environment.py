"""The variables and files that make the Vulkan loader and libglvnd load the probe.

Nothing is loaded until a program makes a Vulkan instance, calls EGL, or asks GLX for a screen.
"""

import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpugauge.layers.records import COUNTERS_VARIABLE, FOLDER_VARIABLE, PROBE_VARIABLE
from gpugauge.probe import library_path

_EGL_FILES, _EGL_FOLDERS = "__EGL_VENDOR_LIBRARY_FILENAMES", "__EGL_VENDOR_LIBRARY_DIRS"
_USUAL_EGL_FOLDERS = "/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d"
_USUAL_DATA_FOLDERS = "/usr/local/share:/usr/share"
_EGL_VENDOR = "GPUGAUGE_LAYER_EGL_"

# What the private Python runs. Its output is the program's, so a failure goes into a file.
_START = """\
import os, sys
try:
    sys.path[:] = map(os.fsdecode, {path!r})
    from gpugauge.layers.start import start
    start()
except BaseException as error:
    folder = os.environ["GPUGAUGE_LAYER_FOLDER"]
    with open(f"{{folder}}/{{os.getpid()}}.failed", "w", errors="replace") as file:
        file.write(repr(error))
"""


def layer_environment(folder: Path, base: Mapping[str, str], counters: Sequence[str]) -> dict[str, str]:
    """Puts the layers' files into `folder`, and gives the variables to add to `base`."""
    if platform.libc_ver()[0] != "glibc" or sys.maxsize < 2**32:  # elsewhere the probe is built without them
        return {}
    probe = library_path()
    # The first entry is the working folder, and an editable installation may not be on the path at all.
    path = [*filter(os.path.isabs, sys.path[not sys.flags.safe_path :]), str(Path(__file__).parents[3])]
    variables = {
        FOLDER_VARIABLE: str(folder),
        PROBE_VARIABLE: str(probe),
        COUNTERS_VARIABLE: "\n".join(counters),
        "GPUGAUGE_LAYER_LIBPYTHON": str(_libpython()),
        "GPUGAUGE_LAYER_PYTHON": getattr(sys, "_base_executable", sys.executable),
        "GPUGAUGE_LAYER_CODE": _START.format(path=list(map(os.fsencode, path))),
    }
    return variables | _vulkan(folder, probe, base) | _glx(folder, probe, base) | _egl(probe, base)


def _libpython() -> Path:
    """This Python as a shared library, or where it would be. The probe then reports that it is missing."""
    # A static build names the archive as its library, even where a shared one lies beside it.
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folder = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    places = [Path(sys.base_prefix, "lib"), folder, folder / (sysconfig.get_config_var("MULTIARCH") or "")]
    return next((place / name for place in places if (place / name).is_file()), places[0] / name)


def _appended(base: Mapping[str, str], variable: str, folder: Path, usual: str = "") -> dict[str, str]:
    return {variable: ":".join(filter(None, (base.get(variable) or usual, str(folder))))}


def _vulkan(folder: Path, probe: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Registers an implicit layer. That lies above the validation layer, which thus checks all it adds."""
    layer = {
        "name": "VK_LAYER_GPUGAUGE_record",
        "type": "GLOBAL",
        "library_path": str(probe),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "Records GPU times for gpugauge run",
        "disable_environment": {"GPUGAUGE_LAYER_DISABLE_VULKAN": "1"},
    }
    (manifests := folder / "vulkan" / "implicit_layer.d").mkdir(parents=True)
    (manifests / "gpugauge.json").write_text(json.dumps({"file_format_version": "1.1.2", "layer": layer}))
    return _appended(base, "XDG_DATA_DIRS", folder, _USUAL_DATA_FOLDERS)


def _glx(folder: Path, probe: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Makes the probe the vendor of screen 0.

    With __GLX_VENDOR_LIBRARY_NAME, libglvnd would load it into every program that merely links libGL.
    """
    forced = "__GLX_FORCE_VENDOR_LIBRARY_0"
    if base.get(forced, "gpugauge") != "gpugauge":
        return {}
    (libraries := folder / "lib").mkdir()
    (libraries / "libGLX_gpugauge.so.0").symlink_to(probe)
    return {forced: "gpugauge"} | _appended(base, "LD_LIBRARY_PATH", libraries)


def _egl(probe: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Each vendor is replaced by a copy of the probe, since libglvnd refuses one library for two.

    The copies are kept in the user's cache: without them, a process that outlives the run has no driver.
    """
    vendors = _egl_vendors(base)
    if not vendors or f"{_EGL_VENDOR}0" in base:  # those of an outer run serve this one too
        return {}
    try:
        cache = Path(base.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpugauge").absolute()
        folder = cache / f"egl-{hashlib.sha256(os.fsencode(probe)).hexdigest()[:12]}"
        folder.mkdir(parents=True, exist_ok=True)
        if os.statvfs(folder).f_flag & os.ST_NOEXEC or ":" in str(folder):
            return {}
        copies = [_keep_copy(probe, folder / f"{_EGL_VENDOR}{at}") for at in range(len(vendors))]
    except (OSError, RuntimeError):  # no home folder to write to
        return {}
    variables = {copy.name: vendor for copy, vendor in zip(copies, vendors, strict=True)}
    return variables | {_EGL_FILES: ":".join(f"{copy}.json" for copy in copies)}


def _keep_copy(probe: Path, copy: Path) -> Path:
    """Makes or updates a copy of the probe and its manifest, atomically, since other runs may use them."""
    manifest, partial = copy.with_suffix(".json"), copy.with_suffix(f".{os.getpid()}")
    if not manifest.exists():
        partial.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": {"library_path": str(copy)}}))
        partial.replace(manifest)
    if not copy.exists() or copy.stat().st_mtime_ns != probe.stat().st_mtime_ns:
        shutil.copy2(probe, partial)
        partial.replace(copy)
    return copy


def _egl_vendors(base: Mapping[str, str]) -> list[str]:
    """The libraries that libglvnd would load, in its order."""
    if _EGL_FILES in base:
        manifests = [Path(name) for name in base[_EGL_FILES].split(":") if name]
    else:
        folders = filter(None, base.get(_EGL_FOLDERS, _USUAL_EGL_FOLDERS).split(":"))
        manifests = [manifest for folder in folders for manifest in sorted(Path(folder).glob("*.json"))]
    libraries = []
    for manifest in manifests:
        with suppress(OSError, ValueError, LookupError, TypeError):  # libglvnd passes over these too
            library = json.loads(manifest.read_bytes())["ICD"]["library_path"]
            libraries.append(str(manifest.absolute().parent / library) if "/" in library else library)
    return list(dict.fromkeys(libraries))

"""CUDA's part of `gpugauge doctor`."""

from pathlib import Path

from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.library import check_release, cupti
from gpugauge.backends.protocols import Check
from gpugauge.model.errors import DeviceError
from gpugauge.probe import library_path


def diagnose() -> list[Check]:
    try:
        driver.initialise()
    except DeviceError as error:
        return [Check("driver", "none usable", False, str(error))]
    checks = [Check("driver", f"{nvml.describe(0).driver}, for CUDA up to {driver.version()}")]
    checks += [Check(f"device {i}", driver.device_name(i)) for i in range(driver.device_count())]
    try:
        check_release(cupti().version)
        checks.append(Check("CUPTI", f"{cupti().release} at {cupti().path}"))
    except DeviceError as error:
        checks.append(Check("CUPTI", "none usable", False, str(error)))
    try:
        library_path()
    except DeviceError as error:
        checks.append(Check("probe", "not built", False, str(error)))
    return checks + _counter_permission()


def _counter_permission() -> list[Check]:
    parameters = Path("/proc/driver/nvidia/params")
    if not parameters.exists():
        return []
    if "RmProfilingAdminOnly: 1" not in parameters.read_text():
        return [Check("counters", "open to every user")]
    remedy = (
        "Timing works without them. For counters, run as root with CAP_SYS_ADMIN, or ask the administrator "
        "to load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0."
    )
    return [Check("counters", "for administrators only", True, remedy)]

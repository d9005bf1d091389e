"""wgpu is an extra."""

import pytest

import gpugauge as gg
from tests.mesa import LLVMPIPE, run_python

ABSENT = "raise ImportError('No module named wgpu')"
OLD = "__version__, version_info = '0.22.2', (0, 22, 2)"


@pytest.mark.parametrize(("module", "found"), [(ABSENT, "not installed"), (OLD, "0.22.2 is installed")])
def test_the_error_names_the_extra(module, found, tmp_path):
    (tmp_path / "wgpu.py").write_text(module)
    done = run_python(LLVMPIPE, "-c", "import gpugauge as gg; gg.WebGPU.create()", status=1, cwd=tmp_path)
    assert found in done.stderr
    assert "pip install 'gpugauge[webgpu]'" in done.stderr


def test_the_demo_runs_on_vulkan_instead(tmp_path):
    (tmp_path / "wgpu.py").write_text(ABSENT)
    driver = LLVMPIPE.but(CUDA_VISIBLE_DEVICES="")
    run_python(driver, "-m", "gpugauge", "demo", "-o", "a.gauge", cwd=tmp_path)
    capture = gg.open(tmp_path / "a.gauge")
    assert {source.api for source in capture.sources} == {"Vulkan"}
    assert capture.summary().work_count == 60

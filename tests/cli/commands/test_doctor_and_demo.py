import os

import gpugauge as gg


def test_doctor_tests_each_back_end(cli):
    found = cli("doctor", "--json").json()
    assert {"webgpu", "vulkan", "opengl"} <= set(found["working"])
    assert all(check["ok"] or check["remedy"] for checks in found["backends"].values() for check in checks)


def test_demo_measures_traces_and_reports(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo.gauge").write_text("mine")
    done = cli("demo")
    assert done.status == 0, done.err
    summary = gg.open("demo-2.gauge").summary()
    assert summary.work_count >= 30
    assert all(m.name in done.out for m in summary.measurements)
    assert ("software" in done.out) == gg.open("demo-2.gauge").sources[0].devices[0].software
    assert (tmp_path / "demo-2.html").as_uri() in done.out
    assert (tmp_path / "demo.gauge").read_text() == "mine"


def test_demo_without_any_driver_says_what_to_install(python, tmp_path):
    hidden = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES")
    environment = os.environ | dict.fromkeys(hidden, "/nothing.json") | {"CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "gpugauge", "demo", cwd=tmp_path, env=environment)
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert "mesa-vulkan-drivers" in done.err
    assert "Traceback" not in done.err

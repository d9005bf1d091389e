"""One visit to every part of the page, in a second engine."""

import shutil

import pytest

import gpugauge as gg
from tests.reports.captures import figures, measurements, training
from tests.reports.firefox import firefox

pytestmark = pytest.mark.skipif(not shutil.which("firefox-esr"), reason="needs Firefox ESR")


def test_links_keys_charts_and_the_address_work(tmp_path):
    root = measurements(training(tmp_path / "train.gauge"), figures())
    page = gg.open(root).report(tmp_path / "train.html", source=True)
    with firefox(tmp_path / "profile") as seen:
        seen.open(page.as_uri())
        seen.click("#kernels tbody a")
        seen.press("n", "n")
        assert seen.words("#matches") == "gemm: 3 of 20 matches"
        seen.press("ArrowRight", "g")
        assert "The host was at load (train.py:4) return next(loader)" in seen.words("#selection")

        seen.wait_for("location.hash === address.text()")
        before = seen.words("#timeline")
        seen.open(seen.evaluate("location.href"))
        assert seen.words("#timeline") == before

        seen.click("#zoom-reset")
        lane, plot = (
            seen.box("#scrolling-names > :nth-child(4)"),
            seen.evaluate("byId('plot').getBoundingClientRect()"),
        )
        seen.click_at(plot["x"] + 0.038 * plot["width"], lane["y"] + 12)
        assert seen.words("#selection h3") == "gemm"

        seen.click(".frames button:nth-child(3)")
        assert seen.words("#flame a") == "Show train.py:4 in the timeline"
        seen.click(".roofline [aria-label=softmax] circle")
        assert "#1 softmax" in seen.words(".kernels th:nth-child(2)")
        seen.box("[data-kind=frames]")
        seen.wait_for("document.querySelector('[data-kind=frames] .scatter')")
        assert seen.problems == []


def test_real_captures_lead_from_a_kernel_to_its_place(shared, tmp_path):
    traces = (
        "kineto/nvidia_multirank",
        "kineto/graph_replay_vllm_decode.json.gz",
        "etl/gpuvis_steamvr.etl.zip",
    )
    with firefox(tmp_path / "profile") as seen:
        for number, trace in enumerate(traces):
            capture = gg.open(shared / "traces" / trace)
            seen.open(capture.report(tmp_path / f"{number}.html").as_uri())
            seen.click("#kernels tbody a")
            seen.press("n")
            assert seen.words("#matches").endswith(f" of {capture.summary().work[0].count:,} matches")

        llama = gg.open(shared / "captures" / "llama_forward.gauge.zip")
        seen.open(llama.report(tmp_path / "llama.html").as_uri())
        assert seen.evaluate("document.querySelector('.roofline circle') !== null")
        assert "Not shown: 41 of 186 dispatches" in seen.words("body")
        assert seen.problems == []

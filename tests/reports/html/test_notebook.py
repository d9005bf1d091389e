import re

from gpugauge.api.outputs import capture_html
from gpugauge.importing.opening import open_reader
from gpugauge.model.measurement import Compared, Contrast
from gpugauge.model.source import Source
from gpugauge.reports.html.drawing import notebook_html
from gpugauge.reports.html.measurement_charts import sample_charts
from gpugauge.reports.views.comparison import comparison_document
from gpugauge.reports.views.measurement import measurement_document
from tests.analysis.captures import add_source, kernel
from tests.reports.captures import HOSTILE, estimate, figures, measurements, samples


def measurement_html(measured, sampled):
    return notebook_html(measurement_document(measured, None, charts=[*sample_charts(measured, sampled)]))


def words(html):
    assert "<script" not in html
    assert "<img" not in html
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", html, flags=re.DOTALL).split())


def test_a_measurement_shows_its_interval_distribution_and_parts():
    html = measurement_html(figures(HOSTILE, converged=False), samples())
    assert "300.0 µs ± 0.5%" in words(html)
    assert all(part in words(html) for part in ("NOT CONVERGED", "softmax", "&lt;/script&gt;", "cold cache"))
    assert html.count('<i style="height:') == 48


def test_a_measurement_needs_no_samples():
    assert 'class="histogram"' not in measurement_html(figures(), samples()[:0])


def test_a_comparison_shows_the_span_s_verdict_only_where_it_differs():
    def shown(span_verdict):
        contrast = Contrast(figures(HOSTILE), estimate(0.8), "faster", estimate(1.2), span_verdict)
        return words(notebook_html(comparison_document(Compared(figures("old"), (contrast,)), None)))

    assert "0.800 (0.796 to 0.804) faster" in shown("faster")
    assert "By span" not in shown("faster")
    assert "is &#34;slower&#34;: 1.200 (1.194 to 1.206)" in shown("slower")


def test_a_capture_shows_its_work_and_measurements(tmp_path):
    root = add_source(tmp_path / "a.gauge", work=[kernel(0, 5, name=HOSTILE), kernel(5, 20)])
    text = words(capture_html(open_reader(measurements(root, figures(n=1)))))
    assert "gemm kernel 1 15.00 µs 75.0%" in text
    assert "attention n=1 300.0 µs" in text


def test_an_empty_capture_says_why(tmp_path):
    root = add_source(tmp_path / "a.gauge", Source(no_work_reason="<img> was idle"))
    assert "&lt;img&gt; was idle" in words(capture_html(open_reader(root)))

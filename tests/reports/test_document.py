"""One document, as the terminal, Markdown and HTML each draw it."""

import html
import re
from dataclasses import replace

import pytest

import gpugauge as gg
from gpugauge.model.locations import Location
from gpugauge.model.source import Source
from gpugauge.reports.document import Advice, Column, Document, Section, Table, number, source_line, text
from gpugauge.reports.html.drawing import notebook_html
from gpugauge.reports.markdown import markdown
from gpugauge.reports.terminal import render
from gpugauge.reports.views.measurement import measurement_document
from tests.analysis.captures import add_source, kernel
from tests.reports.captures import estimate, figures

LINE = Location("train.py", 7, "step")


def in_notebook(document):
    return html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", notebook_html(document), flags=re.DOTALL))


def in_markdown(document):
    return markdown(document).replace("\\", "")


@pytest.mark.parametrize("draw", [render, in_markdown, in_notebook])
def test_all_say_the_same_of_a_measurement(draw):
    drawn = draw(measurement_document(replace(figures(), span=estimate(3e6)), None))
    for said in ("300.0 µs ± 0.5%", "idle for 90.0% of the span", "burst", "softmax", "this chip lacks it"):
        assert said in drawn


def test_a_cut_keeps_the_most_important_rows_in_their_order_and_drops_unknown_columns():
    columns = [Column("N", number), Column("Unknown", lambda _: text(None)), Column("More", text, minor=True)]
    cut = Table("", [9, 3, 7, 1, 2], columns, order=lambda n: n).cut(3, minor_columns=False)
    assert [column.heading for column in cut.columns] == ["N"]
    assert [(row.item, row.importance) for row in cut.rows] == [(3, 1), (7, 2), (9, 0)]
    assert cut.left_out == "and 2 more"
    assert Table("", [], columns).cut(3, minor_columns=True) is None


@pytest.mark.parametrize(("draw", "times"), [(render, 2), (in_notebook, 2), (in_markdown, 0)])
def test_source_text_is_drawn_beside_its_location_but_never_in_markdown(draw, times):
    advice = Advice(title="Slow", evidence="Very.", next_step="Mend it.", location=LINE)
    table = Table("Lines", [LINE], [Column("Line", text), Column("Source", source_line)])
    drawn = draw(Document("run", [Section("a", "A", [advice, table])], source={LINE: "loss.item()"}.get))
    assert (drawn.count("train.py:7"), drawn.count("loss.item()")) == (2, times)


@pytest.mark.parametrize("second", ["blit", "other"])
def test_kinds_are_shown_where_they_tell_rows_of_one_name_apart(tmp_path, second):
    work = [kernel(0, 5, name="blit"), kernel(5, 9, name=second, kind="copy")]
    add_source(tmp_path / "a.gauge", Source(), work=work)
    assert (" Kind " in str(gg.open(tmp_path / "a.gauge").summary())) == (second == "blit")

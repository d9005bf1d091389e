import re
from pathlib import Path

import pytest

from gpugauge.model.source import Clock, Device, Source
from gpugauge.model.tables import SCHEMAS

PAGE = (Path(__file__).parents[2] / "docs" / "capture.md").read_text(encoding="utf-8")


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)^#", PAGE, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize("table", SCHEMAS)
def test_the_manual_lists_exactly_the_columns_of_each_table(table):
    first_cells = " ".join(re.findall(r"^\|([^|]*)", section(table), re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(set(SCHEMAS[table].names) - {"source"})


def test_the_manual_names_every_field_of_a_source():
    fields = {name for kind in (Source, Device, Clock) for name in kind.__struct_fields__}
    assert fields <= set(re.findall(r"`(\w+)`", section("Sources")))

"""Finding counters in a catalogue."""

import re

from gpugauge.backends.counting import Catalogue
from gpugauge.measuring.counters.request import built_in, describe, resolve
from gpugauge.model.counters import PRESETS, Counter
from gpugauge.model.names import name_pattern


def search(catalogue: Catalogue, pattern: str | None) -> list[Counter]:
    """A preset's counters, or else those whose name, group or description matches."""
    if pattern in PRESETS and pattern in catalogue.presets():
        return list(resolve(catalogue, pattern).shown.values())
    counters = [*catalogue.counters(), *map(describe, built_in(catalogue).values())]
    if not pattern:
        return counters
    if exact := catalogue.find(pattern):
        return [exact]
    expression = re.compile(name_pattern(pattern).pattern, re.IGNORECASE)
    return [
        counter
        for counter in counters
        if any(expression.search(text or "") for text in (counter.name, counter.group, counter.description))
    ]

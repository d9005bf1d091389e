"""What a Chrome export holds besides its events, so that it opens again. Viewers pass over these keys.

All of it is plain JSON, and no row is there twice: a row is read from its event, edited or not.
"""

from msgspec import Struct

from gpugauge.model.source import Source

# The first key, with a list of `ExportedSource`.
SOURCES = "gpugauge"
# The last key, with the rows that are no events, in objects that have "source", "table" and "columns".
OTHER_ROWS = "gpugaugeRows"
# An event's key for the number of its source, and for the columns that its track and name stand for.
ROW = "row"
# Exports tell hosts apart without naming them. No real host's name has a space.
HOST_ALIAS = "host "


class ExportedSource(Struct):
    source: Source
    shift_ns: int  # what was added to its times

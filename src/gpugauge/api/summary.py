"""The summary that users hold."""

from typing import Any

import msgspec

from gpugauge.analysis import results
from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.reader import CaptureReader
from gpugauge.parallel.local import Map, local_map
from gpugauge.query.selection import EVERYTHING, Selection


class Summary(results.Summary, frozen=True, kw_only=True):
    """Where the GPU's time went. Attributes give typed objects, and `["key"]` plain JSON values."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def keys(self) -> tuple[str, ...]:
        return self.__struct_fields__

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(f"A summary has no {key!r}. Its keys are: {', '.join(self.keys())}.")
        return msgspec.to_builtins(getattr(self, key))

    def __repr__(self) -> str:
        from gpugauge.reports.terminal import render
        from gpugauge.reports.views.summary import summary_document

        return render(summary_document(self))

    def _repr_html_(self) -> str:
        from gpugauge.reports.html.drawing import notebook_html
        from gpugauge.reports.views.summary import summary_document

        return notebook_html(summary_document(self))


def summary_of(reader: CaptureReader, selection: Selection = EVERYTHING, map: Map = local_map) -> Summary:
    return Summary(**msgspec.structs.asdict(summarise(reader, selection, map)))

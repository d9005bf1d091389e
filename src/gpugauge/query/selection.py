"""Which part of a capture the user asked about, and how to read it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from gpugauge.model.errors import InputError
from gpugauge.model.names import COMMUNICATION, name_pattern
from gpugauge.model.source import Source
from gpugauge.model.tables import FOREVER


@dataclass(frozen=True)
class Selection:
    """A summary's options, as `select` makes them. Times are on each group's axis."""

    from_ns: int = -FOREVER
    to_ns: int = FOREVER
    process: str | None = None
    communication: tuple[str, ...] = ()  # the user's own patterns
    frame_on: str | None = None  # the pattern of the work or scope that ends a step
    library: bool = False  # charge time to lines of libraries too, and not only to the user's own

    @property
    def has_window(self) -> bool:
        return (self.from_ns, self.to_ns) != (-FOREVER, FOREVER)

    def wants(self, pid: int | None, name: str | None) -> bool:
        """Whether the process with this id and name was chosen. Without a choice, all are."""
        if self.process is None:
            return True
        known = (name or "").casefold()
        return self.process.casefold() in (str(pid), known, known.removesuffix(".exe"))

    def wants_source(self, source: Source) -> bool:
        return self.wants(source.pid, source.program)

    def is_communication(self, name: str | None) -> bool:
        return name is not None and _communicates(self.communication, name)


EVERYTHING = Selection()


# Names run to a thousand characters, and every rank has the same ones.
@functools.lru_cache(maxsize=1 << 14)
def _communicates(patterns: tuple[str, ...], name: str) -> bool:
    return any(pattern.search(name) for pattern in (COMMUNICATION, *map(name_pattern, patterns)))


def select(
    from_ns: int | None = None,
    to_ns: int | None = None,
    process: int | str | None = None,
    communication: str | Sequence[str] = (),
    frame_on: str | None = None,
    library: bool = False,
) -> Selection:
    """Check a user's options."""
    start, end = _bound("from_ns", from_ns, -FOREVER), _bound("to_ns", to_ns, FOREVER)
    if start >= end:
        raise InputError(f"The window is empty: from_ns ({from_ns}) is not before to_ns ({to_ns}).")
    if process == "":
        raise InputError("The process is empty. Give a process id or a name, or leave it out.")
    patterns = (communication,) if isinstance(communication, str) else tuple(communication)
    for pattern in patterns:
        if name_pattern(pattern).search(""):
            raise InputError(
                f"The communication pattern {pattern!r} matches every kernel. Give part of a name."
            )
    if frame_on == "":
        raise InputError("The pattern for steps is empty. Give part of a kernel's or a scope's name.")
    return Selection(start, end, None if process is None else str(process), patterns, frame_on, library)


def _bound(option: str, value: int | None, default: int) -> int:
    try:
        return default if value is None else max(-FOREVER, min(int(value), FOREVER))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{option} must be a number of nanoseconds, not {value!r}.") from None

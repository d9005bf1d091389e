"""What a diff holds. Unknown is None, never 0."""

from typing import TYPE_CHECKING, Any, Literal, get_args

from msgspec import Struct

from gpugauge.analysis.kernels import changes as kernel_changes
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Estimate, Verdict

if TYPE_CHECKING:
    from gpugauge.analysis.diff.changes import Changes

# "work" is all the work of a trace together, and "pass" a graphics pass or range.
Kind = Literal["measurement", "work", "frames", "scope", "kernel", "pass"]
Outcome = Literal["slower", "faster", "appeared", "vanished", "undecided", "same"]
Reason = Literal["slower", "span", "uncertain", "conditions", "vanished", "nothing_shared", "incomplete"]
KINDS: tuple[Kind, ...] = get_args(Kind)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


class Difference(Struct, frozen=True, kw_only=True):
    """A condition that was not the same on both sides."""

    what: str
    old: str
    new: str
    comparable: bool  # whether the times still answer the same question


class SpanChange(Struct, frozen=True, kw_only=True):
    old: Estimate
    new: Estimate
    ratio: Estimate
    verdict: Verdict


class Change(Struct, frozen=True, kw_only=True):
    """One thing on both sides. `old` and `new` are nanoseconds for one call or frame."""

    kind: Kind
    name: str
    label: str  # short, and with the params
    params: dict[str, Any] = {}
    verdict: Outcome
    old: Estimate | None
    new: Estimate | None
    ratio: Estimate | None  # new over old; in a trace, of the time in one step, so more calls count too
    effect_ns: float  # the time that it adds: to one call of a measurement, or to the whole new trace
    old_calls: float | None = None
    new_calls: float | None = None
    span: SpanChange | None = None  # None where it is the same figure as the time
    differences: list[Difference] = []
    notes: list[str] = []
    bystander: bool = False  # the frames of a process other than the busiest
    moved: kernel_changes.Changes | None = None  # a measurement's counters and causes, if any moved
    parts: list["Change"] = []  # a measurement's scopes and kernels

    @property
    def span_differs(self) -> bool:
        """Busy time hides launch gaps, so the span can tell another story."""
        return self.span is not None and self.span.verdict not in (self.verdict, "undecided")


class LineChange(Struct, frozen=True, kw_only=True):
    """A line of the program, with the GPU's time and the idle time that it is charged with."""

    old_location: Location | None  # None where that side lacks the line
    new_location: Location | None
    old_gpu_ns: int
    new_gpu_ns: int
    old_idle_ns: int
    new_idle_ns: int
    effect_ns: int


class Length(Struct, frozen=True, kw_only=True):
    """How much longer the new trace is than the old, and what was counted to tell."""

    ratio: float
    # Marked frames or steps; steps found from repetition, which scopes may bear out; or, without steps, time.
    by: Literal["frames", "scopes", "kernels", "time"]
    # False if what repeats may be only a part of the program's step or, without steps, if the work differs.
    confirmed: bool = True
    unjudged: float = 0.0  # new work after the last step that was found, as a share of the steps' work


class Failure(Struct, frozen=True, kw_only=True):
    reason: Reason
    label: str | None  # of the change; None if it is about the whole
    message: str


class Gate(Struct, frozen=True, kw_only=True):
    fail_above_percent: float
    passed: bool
    failures: list[Failure]


class Diff(Struct, frozen=True, kw_only=True):
    old: str
    new: str
    warnings: list[str]
    differences: list[Difference]  # of all the changes, each once
    length: Length | None  # of traces
    changes: "Changes"
    gate: Gate | None
    lines: list[LineChange] = []  # those that moved, in one steady step if there are steps
    checksums: dict[str, str] = {}  # of the new run's source files

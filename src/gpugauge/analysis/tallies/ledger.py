"""The parts into which a device's time is divided, and an account for each.

Every nanosecond of a device goes to exactly one part. The budget lists the accounts, and each finding claims
whole accounts, so no time is promised twice.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto

from gpugauge.analysis.results import BudgetPart
from gpugauge.columns.codes import Totals


class Part(IntEnum):
    # Busy time. Where work overlaps, the part that is listed first gets it.
    PRODUCTS = 0
    ATTENTION = auto()
    FLOAT32_PRODUCTS = auto()  # made without tensor cores
    KERNELS = auto()
    COMMUNICATION = auto()
    PAGEABLE_COPIES = auto()
    HOST_COPIES = auto()
    DEVICE_COPIES = auto()  # and memsets
    OTHER_PROCESSES = auto()
    # Idle time, by what kept the next work away.
    LOADER = auto()
    WAIT = auto()  # the host had waited for the GPU, and so had nothing queued
    COPY_WAIT = auto()  # the same, where it waited for a copy from pageable memory
    HOST = auto()
    LAUNCHES = auto()
    UNTIMED_LAUNCHES = auto()  # short gaps in a trace without submit times
    ALLOCATION = auto()
    GARBAGE = auto()
    COMPILATION = auto()
    FIRST_USE = auto()  # a kernel was chosen and loaded before its first run
    PEERS = auto()  # the host was in a collective
    HELD = auto()  # a long gap before work that had been submitted
    QUEUED = auto()  # the short gaps that lie even between queued kernels
    TRACER = auto()


FIRST_IDLE = Part.LOADER
# As the budget names them, and in its order.
LABELS = {
    Part.PRODUCTS: "matrix products",
    Part.FLOAT32_PRODUCTS: "matrix products",
    Part.ATTENTION: "attention",
    Part.KERNELS: "other kernels",
    Part.COMMUNICATION: "exposed communication",
    Part.PEERS: "exposed communication",
    Part.PAGEABLE_COPIES: "copies",
    Part.HOST_COPIES: "copies",
    Part.DEVICE_COPIES: "copies",
    Part.OTHER_PROCESSES: "other processes",
    Part.LOADER: "idle: data loader",
    Part.WAIT: "idle: blocking waits",
    Part.COPY_WAIT: "idle: blocking copies",
    Part.HOST: "idle: host work",
    Part.LAUNCHES: "idle: launches",
    Part.ALLOCATION: "idle: allocation",
    Part.GARBAGE: "idle: garbage collection",
    Part.COMPILATION: "idle: compilation",
    Part.FIRST_USE: "idle: compilation",
    Part.HELD: "idle: queued work",
    Part.QUEUED: "idle: queued work",
    Part.UNTIMED_LAUNCHES: "idle: unknown",
    Part.TRACER: "tracer",
}
_UNEXPLAINED = LABELS[Part.UNTIMED_LAUNCHES]


@dataclass
class Account:
    """One part of one device's steady time. Stacks and scopes are nodes of the group's trees."""

    total_ns: int = 0
    count: int = 0  # of gaps, or of pieces of work
    by_stack: Totals = field(default_factory=Totals)
    by_scope: Totals = field(default_factory=Totals)  # of the work that ended each gap
    worst: tuple[int, int, int] = (0, 0, 0)  # the longest gap's length and start, and the next work's name
    unsteady_by_stack: Totals = field(default_factory=Totals)  # the time outside the steady steps


Accounts = defaultdict[Part, Account]


def new_ledger() -> defaultdict[int, Accounts]:
    """The accounts of each device, by its code."""
    return defaultdict(lambda: defaultdict(Account))


def budget(accounts: Accounts, steady_ns: int, steps: int) -> list[BudgetPart]:
    """The parts of a mean step. They add up to `steady_ns // steps` exactly."""
    totals: Counter[str] = Counter()
    for part, label in LABELS.items():
        totals[label] += accounts[part].total_ns
    totals[_UNEXPLAINED] += steady_ns - totals.total()
    means = {label: total_ns // steps for label, total_ns in totals.items() if total_ns >= steps}
    if means:
        means[max(means, key=means.__getitem__)] += steady_ns // steps - sum(means.values())
    return [BudgetPart(*pair) for pair in means.items()]

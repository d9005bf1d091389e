"""The fewest passes that collect some counters, under each extension's limits."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Set = TypeVar("Set", bound=Hashable)


@dataclass(frozen=True)
class Demand:
    """The counters wanted of one group. Groups with different settings cannot share a pass; None fits all."""

    names: Sequence[str]
    max_active: int
    setting: Hashable | None


def pack_groups(demands: Sequence[Demand]) -> list[list[str]]:
    """Plans the fewest passes for GL_AMD_performance_monitor.

    Each setting gets passes of its own, and groups without one go beside those. No plan is shorter, since
    every group needs its own number of passes and settings cannot overlap.
    """
    lengths: dict[Hashable, int] = {}
    for demand in demands:
        lengths[demand.setting] = max(
            lengths.get(demand.setting, 0), -(-len(demand.names) // demand.max_active)
        )
    starts: dict[Hashable, int] = {None: 0}
    used = 0
    for setting, length in lengths.items():
        if setting is not None:
            starts[setting], used = used, used + length
    passes: list[list[str]] = [[] for _ in range(max(used, lengths.get(None, 0)))]
    for demand in demands:
        for at, name in enumerate(demand.names):
            passes[starts[demand.setting] + at // demand.max_active].append(name)
    return passes


def cover(sets_of: Mapping[str, Collection[Set]]) -> dict[Set, list[str]]:
    """Chooses the fewest metric sets that hold all counters, and gives the counters to take from each.

    `sets_of` has, for each counter, the sets that hold it.
    """
    choices = sorted(dict.fromkeys(map(tuple, sets_of.values())), key=len)
    chosen = _fewest(choices, len(choices))
    assert chosen is not None  # one set for each choice always does
    taken: dict[Set, list[str]] = {one: [] for one in chosen}
    for name, sets in sets_of.items():
        taken[next(one for one in chosen if one in sets)].append(name)
    return taken


def _fewest(choices: Sequence[tuple[Set, ...]], most: int) -> list[Set] | None:
    """At most `most` sets that include one of each choice, or None.

    It branches on the choice with the fewest sets. Most have one, so the search stays small.
    """
    if not choices:
        return []
    best = None
    for one in choices[0]:
        if (
            most > 0
            and (rest := _fewest([sets for sets in choices if one not in sets], most - 1)) is not None
        ):
            best, most = [one, *rest], len(rest)
    return best

"""Finds counters in a catalogue, and turns presets, names and formulas into the counters to collect."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gpugauge.backends.counting import Catalogue
from gpugauge.model.counters import CYCLES, PRESETS, Counter
from gpugauge.model.derived import TIME, Derived
from gpugauge.model.errors import InputError
from gpugauge.model.names import name_pattern

Asked = str | Derived | Iterable[str | Derived]

# A capture stores these figures in the same column as counters.
_RESERVED = (TIME, "span", "host", CYCLES)


@dataclass(frozen=True)
class Request:
    shown: Mapping[str, Counter]  # what the result holds: all that was asked for, and cycles
    native: Mapping[str, Counter]  # what the device collects
    derived: Mapping[str, Derived]  # each comes after those that it uses


def resolve(catalogue: Catalogue, asked: Asked) -> Request:
    wanted = [entry for item in listed_items(asked) for entry in _expand(catalogue, item)]
    resolver = _Resolver(catalogue, built_in(catalogue) | _defined(catalogue, wanted))
    names = [entry if isinstance(entry, str) else entry.name for entry in wanted]
    if CYCLES in resolver.formulas:
        names.append(CYCLES)
    shown = {name: resolver.add(name) for name in names}
    return Request(shown, resolver.native, resolver.derived)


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


def built_in(catalogue: Catalogue) -> dict[str, Derived]:
    """The derived counters that come with a catalogue. They can be asked for by name."""
    entries = (entry for preset in catalogue.presets().values() for entry in preset)
    found = {entry.name: entry for entry in entries if isinstance(entry, Derived)}
    if cycles := catalogue.cycles():
        found[CYCLES] = Derived(CYCLES, repr(cycles), "cycle", f"elapsed device cycles ({cycles})")
    return found


def describe(derived: Derived) -> Counter:
    description = derived.description or derived.formula
    return Counter(derived.name, "derived", description, derived.unit, combine="formula")


def nearest(catalogue: Catalogue, name: str) -> list[str]:
    """A few real names like `name`, the most alike first."""
    known = [*catalogue.presets(), *built_in(catalogue), *(counter.name for counter in catalogue.counters())]
    # Where names take suffixes, the catalogue lists only one of them, so stems are what is compared.
    stem, dot, suffix = name.partition(".")
    by_stem = {other.partition(".")[0].lower(): other for other in reversed(known)}
    close = difflib.get_close_matches(stem.lower(), by_stem, n=4, cutoff=0.5)
    close = close or [other for other in by_stem if stem.lower() in other][:4]
    suffixed = ((by_stem[other], by_stem[other].partition(".")[0] + dot + suffix) for other in close)
    return [same if catalogue.find(same) else listed for listed, same in suffixed]


def listed_items(asked: Asked) -> list[str | Derived]:
    items = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked]
    if not items or not all(isinstance(item, str | Derived) for item in items):
        raise InputError(
            f'counters takes presets, names and gg.Derived, as in counters=["overview"]; got {asked!r}.'
        )
    return items


def _expand(catalogue: Catalogue, item: str | Derived) -> Iterable[str | Derived]:
    if isinstance(item, Derived):
        return [item]
    if item not in PRESETS:
        is_glob = any(wildcard in item for wildcard in "*?[") and catalogue.find(item) is None
        return (is_glob and _matching(catalogue, item)) or [item]
    presets = catalogue.presets()
    if item not in presets:
        raise InputError(
            f"This device has no counters for the preset {item!r}. "
            f"Its presets: {', '.join(presets) or 'none'}. `gpugauge counters` lists what it has."
        )
    return presets[item]


def _matching(catalogue: Catalogue, glob: str) -> list[str]:
    """The counters that match a glob. Where names take suffixes, it may end in any that they take."""
    stem, dot, suffix = glob.partition(".")
    found = []
    for name in (*(counter.name for counter in catalogue.counters()), *built_in(catalogue)):
        if fnmatchcase(own_stem := name.partition(".")[0], stem):
            if fnmatchcase(name, glob) or not dot:
                found.append(name)
            elif catalogue.find(suffixed := own_stem + dot + suffix):
                found.append(suffixed)
    return [name for name in found if name != CYCLES]


def _defined(catalogue: Catalogue, wanted: list[str | Derived]) -> dict[str, Derived]:
    defined: dict[str, Derived] = {}
    for entry in wanted:
        if isinstance(entry, str):
            continue
        taken = entry.name in _RESERVED or catalogue.find(entry.name) is not None
        if taken or defined.setdefault(entry.name, entry) != entry:
            raise InputError(f"The name {entry.name!r} is taken. Give the derived counter another.")
    return defined


class _Resolver:
    def __init__(self, catalogue: Catalogue, formulas: Mapping[str, Derived]) -> None:
        self.catalogue = catalogue
        self.formulas = formulas
        self.native: dict[str, Counter] = {}
        self.derived: dict[str, Derived] = {}

    def add(self, name: str, users: tuple[str, ...] = ()) -> Counter:
        """Take in a counter and all that it needs. `users` are the formulas that led here."""
        if name in users:
            raise InputError(f"A derived counter cannot use itself: {' uses '.join((*users, name))}.")
        if name not in self.formulas:
            return self._add_native(name, users)
        derived = self.formulas[name]
        if name not in self.derived:
            for used in derived.inputs:
                if used != TIME:
                    self.add(used, (*users, name))
            self.derived[name] = derived
        return describe(derived)

    def _add_native(self, name: str, users: tuple[str, ...]) -> Counter:
        counter = self.native.get(name) or self.catalogue.find(name)
        where = f" (in the formula of {users[-1]!r})" if users else ""
        if counter is None:
            near = ", ".join(nearest(self.catalogue, name))
            hint = f" The nearest are: {near}." if near else ""
            raise InputError(
                f"There is no counter {name!r}{where}.{hint} `gpugauge counters PATTERN` searches them all."
            )
        if users and counter.value_type == "bytes":
            raise InputError(f"The counter {name!r}{where} is an opaque report, not a number.")
        self.native[name] = counter
        return counter

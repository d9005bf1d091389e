"""Records what the rules for causes are given, for the benchmark's workloads. Needs an NVIDIA GPU.

python -m tests.analysis.kernels.record_profiles
"""

import json
import lzma
from pathlib import Path
from unittest import mock

import numpy as np

from gpugauge.model.instructions import Counts, KernelProfile, SmLimits
from gpugauge.model.measurement import Dispatch, Estimate

FILE = Path(__file__).with_name("planted.json.xz")
_MOST_INSTRUCTIONS = 2000
_ARRAYS = ("ops", "line_of", "blamed_line_of", "sampled", "blamed")
_LAUNCH = ("name", "kind", "grid", "block", "registers", "shared_bytes")


def load():
    """By name: a case's kinds and lines, and what `explained` is given for it and for its twin, if any."""

    def restored(launches, profile, counts, sm):
        dispatches = []
        for index, (kernel, values) in enumerate(launches):
            exact = {name: Estimate(value, value, value, 1, True) for name, value in values.items()}
            kernel |= {name: tuple(kernel[name]) for name in ("grid", "block")}
            dispatches.append(Dispatch(index, time=exact.pop("time"), counters=exact, **kernel))
        arrays = {name: np.array(profile[name]) for name in _ARRAYS}
        counts = counts and Counts(**{name: np.array(values, float) for name, values in counts.items()})
        return dispatches, KernelProfile(**profile | arrays, counts=counts), SmLimits(**sm)

    found = json.loads(lzma.decompress(FILE.read_bytes()))
    return {
        name: (kinds.split(), lines, restored(**slow), mended and restored(**mended))
        for name, (kinds, lines, slow, mended) in found.items()
    }


def _recorded(workload):
    import gpugauge as gg
    from gpugauge.api import explaining

    with mock.patch.object(explaining, "explained", wraps=explaining.explained) as explained:
        gg.explain(workload)
    return explained.call_args.args[:3]


def _stored(dispatches, profiles, sm):
    """None unless the workload launches one kernel, and that is short."""
    if len({*profiles.values()}) != 1 or len(profiles) != len(dispatches):
        return None
    profile = vars(profiles[0]).copy()
    counts = profile.pop("counts")
    profile |= {name: profile[name].round().astype(int).tolist() for name in _ARRAYS}
    launches = [
        (
            {name: getattr(each, name) for name in _LAUNCH},
            {name: round(known.value, 2) for name, known in {"time": each.time, **each.counters}.items()},
        )
        for each in dispatches
    ]
    stored = {
        "launches": launches,
        "profile": profile | {"lines": [(Path(path).name, line) for path, line in profile["lines"]]},
        "counts": counts and {name: values.astype(int).tolist() for name, values in vars(counts).items()},
        "sm": vars(sm),
    }
    return stored if len(profile["ops"]) <= _MOST_INSTRUCTIONS else None


def save(recorded):
    """Each is a name, kinds, lines, and what `explained` was given for the workload and for its twin."""
    found = {}
    for name, kinds, lines, *given in recorded:
        slow, mended = (each and _stored(*each) for each in given)
        if slow and (mended or not kinds):
            found[name] = (kinds, sorted(lines), slow, mended)
    FILE.write_bytes(lzma.compress(json.dumps(found).encode()))


if __name__ == "__main__":
    from benchmarks.planted import applied, everyday
    from benchmarks.planted.cases import cases, planted_lines

    save(
        (
            c.name,
            c.kind,
            planted_lines(c.name, c.source),
            _recorded(c.slow),
            c.mended and _recorded(c.mended),
        )
        for c in (*cases(), *everyday.cases(), *applied.cases())
    )

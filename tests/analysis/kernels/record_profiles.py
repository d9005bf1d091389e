"""Records what the rules for causes are given, for the benchmark's kernels. Needs an NVIDIA GPU.

python -m tests.analysis.kernels.record_profiles
"""

import json
import lzma
import sys
from pathlib import Path

import numpy as np

from gpugauge.model.instructions import Counts, KernelProfile, SmLimits
from gpugauge.model.measurement import Dispatch, Estimate

FILE = Path(__file__).with_name("planted.json.xz")
_MOST_INSTRUCTIONS = 2000
_ARRAYS = ("ops", "line_of", "blamed_line_of", "sampled", "blamed")
_LAUNCH = ("name", "kind", "grid", "block", "registers", "shared_bytes")


def load():
    """By name: a case's kind and lines, and the dispatch, profile and limits of its kernel and its twin."""

    def restored(kernel, time_ns, counters, profile, counts, sm):
        exact = {
            name: Estimate(value, value, value, 1, True) for name, value in {"": time_ns, **counters}.items()
        }
        profile.setdefault("blamed_line_of", profile["line_of"])
        arrays = {name: np.array(profile[name]) for name in _ARRAYS}
        counts = counts and Counts(**{name: np.array(values, float) for name, values in counts.items()})
        kernel |= {name: tuple(kernel[name]) for name in ("grid", "block")}
        dispatch = Dispatch(0, time=exact.pop(""), counters=exact, **kernel)
        return dispatch, KernelProfile(**profile | arrays, counts=counts), SmLimits(**sm)

    found = json.loads(lzma.decompress(FILE.read_bytes()))
    return {
        name: (kind, lines, restored(**slow), restored(**mended))
        for name, (kind, lines, slow, mended) in found.items()
    }


def _recorded(workload):
    import gpugauge as gg
    from gpugauge.api import explaining

    given, own = [], explaining.explained
    explaining.explained = lambda *arguments: given.extend(arguments) or own(*arguments)
    gg.explain(workload)
    explaining.explained = own
    (kernel,), profiles, sm, _ = given
    return stored(kernel, profiles[0], sm)


def stored(kernel, profile, sm):
    profile = vars(profile).copy()
    counts = profile.pop("counts")
    profile |= {name: profile[name].round().astype(int).tolist() for name in _ARRAYS}
    return {
        "kernel": {name: getattr(kernel, name) for name in _LAUNCH},
        "time_ns": round(kernel.time.value),
        "counters": {name: round(counter.value, 2) for name, counter in kernel.counters.items()},
        "profile": profile | {"lines": [(Path(path).name, line) for path, line in profile["lines"]]},
        "counts": counts and {name: values.astype(int).tolist() for name, values in vars(counts).items()},
        "sm": vars(sm),
    }


def main(file=FILE):
    from benchmarks.planted.cases import cases, planted_lines

    found = {}
    for case in cases():
        slow, mended = _recorded(case.slow), _recorded(case.mended)
        if max(len(each["profile"]["ops"]) for each in (slow, mended)) <= _MOST_INSTRUCTIONS:
            found[case.name] = (case.kind, sorted(planted_lines(case.name, case.source)), slow, mended)
    Path(file).write_bytes(lzma.compress(json.dumps(found).encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])

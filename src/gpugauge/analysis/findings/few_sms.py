"""The finding of a GPU that is busy nearly all the time, with most of its SMs at rest."""

from collections import Counter

import numpy as np

from gpugauge.analysis.breakdown.budget import Part
from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.breakdown.counters import Counters
from gpugauge.analysis.findings.busy import float32_products
from gpugauge.analysis.findings.evidence import Advice, Evidence
from gpugauge.analysis.results import Finding
from gpugauge.model.units import percent

# Below this share of SMs, a kernel leaves the GPU mostly empty.
_FEW = 0.5
# Of the judged time. A GPU that is idle for more has findings of its idle time.
_BUSY, _WORTH_SAYING = 0.6, 0.2


def few_sms(seen: Evidence, counters: Counters) -> Finding | None:
    """Communication is left out: it takes few SMs on purpose."""
    figures = counters.devices[seen.code].steady.figures() if seen.code in counters.devices else None
    active = figures and figures["sm_active"]
    own = [code for code, kind in enumerate(counters.kinds.keys) if kind.device == seen.code]
    if not isinstance(active, float) or seen.judged_ns <= 0:
        return None
    busy = seen.share(counters.steady_ns[own].sum())
    spare_ns, by_stack, by_name = 0, np.zeros(len(seen.breakdown.stacks), np.int64), Counter[int]()
    # The finding of float32 products claims their time, and no time is claimed twice.
    claimed = (seen.breakdown.parts.of_name == Part.FLOAT32_PRODUCTS.value) & bool(float32_products(seen))
    for code, share in counters.sm_shares(seen.code):
        kind = counters.kinds.keys[code]
        if share < _FEW and not claimed[kind.name : kind.name + 1].any():
            unused_ns = round(counters.steady_ns[code] * (1 - share))
            spare_ns += unused_ns
            by_stack[kind.stack] += unused_ns
            by_name[kind.name] += unused_ns
    # Small kernels that run side by side may fill the GPU together.
    spare_ns = min(spare_ns, round((busy - active) * seen.judged_ns))
    if busy < _BUSY or seen.share(spare_ns) < _WORTH_SAYING:
        return None
    name = readable(*seen.breakdown.catalogue.names.keys[by_name.most_common(1)[0][0]])
    advice = Advice(
        "The GPU looks busy, but few of its SMs work",
        f"{seen.device.label} had work for {percent(busy)} of the time, but on average {percent(active)} of "
        f"its SMs were active. Kernels that leave most of them empty, above all {name}, could be shorter by "
        f"up to {seen.part(spare_ns)}.",
        "Give each launch more blocks: take a larger batch, join small problems into one call, or split a "
        "long loop over blocks. Independent small kernels can also run side by side on several streams.",
    )
    return seen.finding("few_sms", None, spare_ns, seen.blame(by_stack), advice)

"""Joins a kernel's samples and counts to its code."""

import numpy as np

from gpugauge.backends.cuda.code.cubin import Cubin, SourceLine
from gpugauge.backends.cuda.code.sass import Program
from gpugauge.backends.cuda.code.sources import language_of, source_lines
from gpugauge.backends.cuda.code.tally import Function, Tally
from gpugauge.columns.arrays import Floats
from gpugauge.columns.codes import Numbering
from gpugauge.model.instructions import Counts, KernelProfile

_STALLED, _NOT_ISSUED = "smsp__pcsamp_warps_issue_stalled_", "_not_issued"


def kernel_profile(function: Function, cubin: Cubin | None, samples: Tally, counted: Tally) -> KernelProfile:
    """Without a cubin, there are only the reasons for the whole kernel."""
    code = cubin.code(function.name) if cubin else np.zeros((0, 2), np.uint64)
    size = max(len(code), len(counted.table(function)), len(samples.table(function)))
    table = samples.table(function, size)
    # CUPTI counts each reason twice: in all samples, and in those of cycles in which nothing was issued.
    is_stall = np.array([name.startswith(_STALLED) for name in samples.columns])
    is_idle = np.array([name.endswith(_NOT_ISSUED) for name in samples.columns])
    reasons = [
        name.removeprefix(_STALLED) for name in np.array(samples.columns)[is_stall & ~is_idle].tolist()
    ]
    sampled = table[:, is_stall & ~is_idle]
    issuing = 1 - table[:, is_idle].sum() / max(sampled.sum(), 1)
    counts = None
    if function in counted.functions():
        counts = Counts(**dict(zip(counted.columns, counted.table(function, size).T, strict=True)))
    if cubin is None or len(code) < size:
        unknown = np.zeros(size, np.int64)
        return KernelProfile(
            language_of(function.name, None),
            unknown,
            [],
            unknown - 1,
            reasons,
            sampled,
            sampled,
            issuing,
            None,
        )

    program = Program(code, cubin.architecture)
    blamed = program.blame(sampled, reasons, _weights(counts, sampled[:, reasons.index("selected")]))
    numbering = Numbering[SourceLine]()
    line_of = np.array(
        [numbering.number(line) if line else -1 for line in source_lines(cubin, function.name)]
    )
    lines = [(line.path, line.line) for line in numbering.keys]
    first_path = (
        cubin_path.path if (cubin_path := next(filter(None, cubin.lines(function.name)), None)) else None
    )
    language = language_of(function.name, first_path)
    return KernelProfile(language, program.ops, lines, line_of, reasons, sampled, blamed, issuing, counts)


def _weights(counts: Counts | None, selected: Floats) -> Floats:
    """How much of a wait each instruction is likely to cause: its traffic, or else how often it runs."""
    if counts is not None:
        traffic: Floats = counts.executed + counts.sectors + counts.local_sectors + counts.wavefronts
        return traffic + 1e-9
    # A single instruction has few samples, and its neighbours mostly run as often.
    return np.convolve(selected, np.ones(9))[4:-4] + 0.1

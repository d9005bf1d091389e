"""From a counter data image to figures. The image is of `x + x` on 2^10 and 2^24 floats, cold, on an H100."""

import lzma
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpugauge.backends.cuda.counters.catalogue import catalogue_of
from gpugauge.backends.cuda.counters.collector import DryRun, readings_of
from gpugauge.measuring.counters.request import resolve
from gpugauge.measuring.counters.rounds import find_places, merge
from tests.measuring.counters.simulated import timed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUPTI is installed only on Linux")

HIT_RATE, HITS = "lts__t_sector_hit_rate.pct", "lts__t_sectors_lookup_hit.sum"
BLOCKS, READ = "sm__ctas_launched.sum", "dram__bytes_read.sum"
SEEN = DryRun(["add", "add"], [[1, 1, 1, 128, 1, 1], [16384, 1, 1, 128, 1, 1]], False, False, 0)


def read(seen):
    catalogue = catalogue_of("GH100")
    request = resolve(catalogue, [HIT_RATE, HITS, BLOCKS, READ])
    image = np.frombuffer(lzma.decompress(Path(__file__).with_name("two_adds.xz").read_bytes()), np.uint8)
    values = catalogue.configuration(list(request.native)).evaluate(image)
    return request, readings_of(catalogue, list(request.native), values, seen)


def test_counts_and_a_ratio_of_the_whole():
    request, readings = read(SEEN)
    done = merge(request, readings, find_places(timed("add", "add"), readings, []))
    assert done.exact[BLOCKS].tolist() == [16385, 1, 16384]
    assert done.values[READ][2] == pytest.approx(4 << 24, rel=0.01)
    assert (readings.capacities[READ] > readings.values[READ]).all()
    whole, small, large = done.values[HIT_RATE]
    assert whole == pytest.approx(100 * done.values[HITS][0] / readings.weights[HIT_RATE].sum())
    assert abs(whole - (small + large) / 2) > 10


def test_a_graph_loses_only_what_depends_on_elapsed_time():
    _, readings = read(replace(SEEN, launches_graphs=True))
    assert (list(readings.missing), readings.dispatches) == (["sm__cycles_elapsed.max"], None)
    assert set(readings.values) == {HIT_RATE, HITS, BLOCKS, READ}


def test_calls_that_differ_are_told_apart():
    assert SEEN.difference(SEEN) is None
    assert "add where another launched mul" in SEEN.difference(replace(SEEN, names=["add", "mul"]))
    assert "launched nothing" in SEEN.difference(replace(SEEN, names=["add"]))
    assert "grid" in SEEN.difference(replace(SEEN, shapes=SEEN.shapes[::-1]))
